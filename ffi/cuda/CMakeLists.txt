# The module of CUDA kernels, if NUMR_JAX_CUDA asks for it.
if(NOT DEFINED NUMR_JAX_CUDA)
  set(NUMR_JAX_CUDA "$ENV{NUMR_JAX_CUDA}")
endif()
string(TOUPPER "${NUMR_JAX_CUDA}" choice)
if(NOT choice MATCHES "^(|AUTO|ON|OFF)$")
  message(FATAL_ERROR "NUMR_JAX_CUDA must be AUTO, ON or OFF; got '${NUMR_JAX_CUDA}'")
elseif(choice STREQUAL "OFF")
  return()
endif()

# The compute capabilities of this machine's GPUs, from 8.0 on.
execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                OUTPUT_VARIABLE reported ERROR_QUIET)
string(REGEX MATCHALL "[0-9]+\\.[0-9]" present "${reported}")
list(TRANSFORM present REPLACE "\\." "")
list(FILTER present EXCLUDE REGEX "^[0-7].$")
list(REMOVE_DUPLICATES present)

if(NOT choice STREQUAL "ON")
  include(CheckLanguage)
  if(present)
    check_language(CUDA)
  endif()
  if(NOT present OR NOT CMAKE_CUDA_COMPILER)
    return()
  endif()
endif()

if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES ${present})
  if(NOT present)
    set(CMAKE_CUDA_ARCHITECTURES 80-real 90)  # the driver compiles the second for later GPUs
  endif()
endif()
enable_language(CUDA)
find_package(CUDAToolkit REQUIRED)
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)

add_python_module(cuda
  dispatch.cc
  module.cc
  transpose.cu
  workers.cu
  conv/choice.cu
  conv/filter_bank.cu
  conv/forward.cu
  conv/march_forward.cu
  conv/march_gradient.cu
  conv/patch_forward.cu
  conv/patch_gradient.cu
  conv/shares.cu
  conv/sweep.cu
  conv/weight_gradient.cu
  search/bincount.cu
  search/count_nonzero.cu
  search/few_values.cu
  search/nonzero.cu
  search/searchsorted.cu
  search/unique.cu
  search/unravel.cu
  search/where.cu
  solve/singles.cu
  solve/solve.cu
  solve/substitution.cu
  solve/teams.cu
  sort/network.cu
  sort/radix_select.cu
  sort/radix_sort.cu
  sort/sort.cu
  sort/team_select.cu
  sort/top_k.cu
  sort/warp_select.cu)
target_link_libraries(cuda PRIVATE handlers xla_headers CUDA::cudart_static)
# The first flag lets kernels call what ffi/common defines as constexpr.
target_compile_options(cuda PRIVATE
  "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;-Xcompiler=-Wall,-Wextra,-Wno-psabi>")
set_target_properties(cuda PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}")
