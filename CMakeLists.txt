cmake_minimum_required(VERSION 3.26...3.31)
project(numr_jax LANGUAGES CXX)

set(NUMR_JAX_SANITIZE "" CACHE STRING "Sanitizers for the host code, such as address,undefined")
option(NUMR_JAX_SELF_CHECK "Build the program in tests/native instead of the Python modules")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)  # there are none, and Clang would need another tool for it
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

set(HOST_FLAGS -Wall -Wextra -Wno-psabi -fopenmp-simd -ffp-contract=fast -fno-math-errno)
if(CMAKE_CXX_COMPILER_ID MATCHES "Clang")
  list(APPEND HOST_FLAGS -Wno-pass-failed)  # the pragmas on loops are only hints
endif()
if(NUMR_JAX_SANITIZE)
  # Tracking the scopes of the unrolled kernels' variables takes ten times as long to compile.
  list(APPEND HOST_FLAGS -fsanitize=${NUMR_JAX_SANITIZE} -fno-sanitize-recover=all
                         -fno-sanitize-address-use-after-scope -O1 -g1)
  add_link_options(-fsanitize=${NUMR_JAX_SANITIZE})
endif()

add_library(settings INTERFACE)
target_include_directories(settings INTERFACE ffi)
target_compile_options(settings INTERFACE "$<$<COMPILE_LANGUAGE:CXX>:${HOST_FLAGS}>")

add_subdirectory(ffi/cpu)
if(NUMR_JAX_SELF_CHECK)
  add_subdirectory(tests/native)
  return()
endif()

find_package(Python 3.12 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import jaxlib; print(jaxlib.__path__[0])"
  OUTPUT_VARIABLE JAXLIB_DIR OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

add_library(xla_headers INTERFACE)
target_include_directories(xla_headers SYSTEM INTERFACE "${JAXLIB_DIR}/include")

# Shared by all back ends: they check a call, and pass it to a kernel.
add_library(handlers OBJECT
  ffi/handlers/call.cc
  ffi/handlers/conv.cc
  ffi/handlers/dtypes.cc
  ffi/handlers/search.cc
  ffi/handlers/solve.cc
  ffi/handlers/sort.cc)
target_link_libraries(handlers PUBLIC settings xla_headers)

add_library(cpu_dispatch OBJECT ffi/cpu/dispatch.cc)
target_link_libraries(cpu_dispatch PRIVATE settings xla_headers)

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
add_python_module(cpu_features ffi/cpu/features.cc)
foreach(set IN LISTS INSTRUCTION_SETS)
  add_python_module(cpu_${set} ffi/cpu/module.cc)
  target_link_libraries(cpu_${set} PRIVATE handlers cpu_dispatch cpu_runtime ${set}_kernels)
endforeach()

add_subdirectory(ffi/cuda)
