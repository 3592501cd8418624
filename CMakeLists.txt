cmake_minimum_required(VERSION 3.26...3.31)
project(numr_jax LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import jaxlib; print(jaxlib.__path__[0])"
  OUTPUT_VARIABLE JAXLIB_DIR OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

add_library(xla_headers INTERFACE)
target_include_directories(xla_headers SYSTEM INTERFACE "${JAXLIB_DIR}/include")

add_library(settings INTERFACE)
target_include_directories(settings INTERFACE ffi)

set(HOST_FLAGS -Wall -Wextra -Wno-psabi -fopenmp-simd -ffp-contract=fast -fno-math-errno)
target_compile_options(settings INTERFACE "$<$<COMPILE_LANGUAGE:CXX>:${HOST_FLAGS}>")

# Shared by all back ends: they check a call, and pass it to a kernel.
add_library(handlers OBJECT
  ffi/handlers/call.cc
  ffi/handlers/conv.cc
  ffi/handlers/dtypes.cc
  ffi/handlers/search.cc
  ffi/handlers/solve.cc
  ffi/handlers/sort.cc)
target_link_libraries(handlers PUBLIC settings xla_headers)

# Shared by all instruction sets.
add_library(cpu_runtime OBJECT
  ffi/cpu/dispatch.cc
  ffi/cpu/memory.cc
  ffi/cpu/parallel.cc
  ffi/cpu/solve/lapack.cc)
target_link_libraries(cpu_runtime PUBLIC settings xla_headers)

# Compiled once per instruction set.
set(KERNEL_SOURCES
  ffi/cpu/conv/conv.cc
  ffi/cpu/conv/copy.cc
  ffi/cpu/conv/dense.cc
  ffi/cpu/conv/depthwise.cc
  ffi/cpu/conv/dot_products.cc
  ffi/cpu/conv/plan.cc
  ffi/cpu/conv/slide.cc
  ffi/cpu/conv/slider.cc
  ffi/cpu/conv/weight_gradient.cc
  ffi/cpu/conv/window.cc
  ffi/cpu/conv/winograd.cc
  ffi/cpu/products.cc
  ffi/cpu/search/bincount.cc
  ffi/cpu/search/count_nonzero.cc
  ffi/cpu/search/nonzero.cc
  ffi/cpu/search/searchsorted.cc
  ffi/cpu/search/table_search.cc
  ffi/cpu/search/unique.cc
  ffi/cpu/search/unravel.cc
  ffi/cpu/search/where.cc
  ffi/cpu/solve/blocked.cc
  ffi/cpu/solve/by_matrix.cc
  ffi/cpu/solve/lanes.cc
  ffi/cpu/solve/small_products.cc
  ffi/cpu/solve/solve.cc
  ffi/cpu/sort/bucket_sort.cc
  ffi/cpu/sort/cell_sort.cc
  ffi/cpu/sort/counting_sort.cc
  ffi/cpu/sort/hash_sort.cc
  ffi/cpu/sort/key_codec.cc
  ffi/cpu/sort/lane_sort.cc
  ffi/cpu/sort/presorted.cc
  ffi/cpu/sort/rank_sort.cc
  ffi/cpu/sort/select.cc
  ffi/cpu/sort/sort.cc
  ffi/cpu/sort/ties.cc
  ffi/cpu/sort/top_k.cc
  ffi/cpu/transpose.cc)

# The compiled modules form a top-level package of their own, _numr_jax, so that a source checkout
# on the import path does not hide them.
# Installing strips them; a build tree keeps their symbols for profilers.
function(add_python_module name)
  nanobind_add_module(${name} NOMINSIZE NOSTRIP ${ARGN})
  target_link_libraries(${name} PRIVATE settings)
  target_compile_definitions(${name} PRIVATE NUMR_MODULE=${name})
  install(TARGETS ${name} LIBRARY DESTINATION _numr_jax)
endfunction()

# Each instruction set is a separate module, so the linker can never hand an inline function that
# was compiled for a wider set to a narrower one.
function(add_instruction_set name)
  add_library(${name}_kernels OBJECT ${KERNEL_SOURCES})
  target_link_libraries(${name}_kernels PRIVATE settings)
  target_compile_options(${name}_kernels PRIVATE ${ARGN})
  add_python_module(cpu_${name} ffi/cpu/module.cc)
  target_link_libraries(cpu_${name} PRIVATE handlers cpu_runtime ${name}_kernels)
endfunction()

add_python_module(cpu_features ffi/cpu/features.cc)
add_instruction_set(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  # ffi/cpu/features.cc tests the processor for these same features.
  set(AVX2_FLAGS -mavx2 -mfma -mbmi -mbmi2 -mpopcnt)
  add_instruction_set(avx2 ${AVX2_FLAGS})
  add_instruction_set(avx512 ${AVX2_FLAGS} -mavx512f -mavx512bw -mavx512dq -mavx512vl
                      -mprefer-vector-width=512)
endif()

add_subdirectory(ffi/cuda)
