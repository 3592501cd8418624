// Tells Python which kernel modules this processor can run, before any of them is loaded.
#include <nanobind/nanobind.h>

NB_MODULE(NUMR_MODULE, module) {
  module.def("instruction_sets", [] {
    nanobind::list sets;
    sets.append("baseline");
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
        __builtin_cpu_supports("bmi") && __builtin_cpu_supports("bmi2") &&
        __builtin_cpu_supports("popcnt")) {
      sets.append("avx2");
      if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
        sets.append("avx512");
      }
    }
#endif
    return sets;
  });
}
