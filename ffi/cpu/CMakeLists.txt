# The CPU kernels, which need neither Python nor XLA: a library `<set>_kernels` for each of
# INSTRUCTION_SETS, and `cpu_runtime`, which all of them share.
add_library(cpu_runtime OBJECT memory.cc parallel.cc solve/lapack.cc)
target_link_libraries(cpu_runtime PRIVATE settings)

set(KERNEL_SOURCES
  conv/conv.cc
  conv/copy.cc
  conv/dense.cc
  conv/depthwise.cc
  conv/dot_products.cc
  conv/packed_weights.cc
  conv/plan.cc
  conv/slide.cc
  conv/slider.cc
  conv/strips.cc
  conv/weight_gradient.cc
  conv/window.cc
  conv/winograd.cc
  conv/winograd_gradient.cc
  products.cc
  search/bincount.cc
  search/count_nonzero.cc
  search/nonzero.cc
  search/searchsorted.cc
  search/table_search.cc
  search/unique.cc
  search/unravel.cc
  search/where.cc
  solve/blocked.cc
  solve/by_matrix.cc
  solve/lanes.cc
  solve/small_products.cc
  solve/solve.cc
  sort/bucket_sort.cc
  sort/cell_sort.cc
  sort/common_key.cc
  sort/counting_sort.cc
  sort/hash_sort.cc
  sort/key_codec.cc
  sort/lane_sort.cc
  sort/presorted.cc
  sort/rank_sort.cc
  sort/select.cc
  sort/sort.cc
  sort/ties.cc
  sort/top_k.cc
  transpose.cc)

set(INSTRUCTION_SETS baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  list(APPEND INSTRUCTION_SETS avx2 avx512)
  # features.cc tests the processor for these same features.
  set(avx2_flags -mavx2 -mfma -mbmi -mbmi2 -mpopcnt)
  set(avx512_flags ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl
                   -mprefer-vector-width=512)
endif()

foreach(set IN LISTS INSTRUCTION_SETS)
  add_library(${set}_kernels OBJECT ${KERNEL_SOURCES})
  target_link_libraries(${set}_kernels PRIVATE settings)
  target_compile_options(${set}_kernels PRIVATE ${${set}_flags})
endforeach()
return(PROPAGATE INSTRUCTION_SETS)
