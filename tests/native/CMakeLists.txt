# A program for each instruction set, for where JAX cannot run or would drown a sanitizer's reports.
find_package(Threads REQUIRED)

add_library(checks OBJECT conv.cc main.cc parallel.cc search.cc solve.cc sort.cc)
target_link_libraries(checks PRIVATE settings)

foreach(set IN LISTS INSTRUCTION_SETS)
  add_executable(self_check_${set})
  target_link_libraries(self_check_${set} PRIVATE checks cpu_runtime ${set}_kernels Threads::Threads)
  set_target_properties(self_check_${set} PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}")
endforeach()
