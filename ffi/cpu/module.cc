// The Python module of one instruction set's kernels.
#include "handlers/module.h"

#include <nanobind/nanobind.h>

#include "cpu/solve/lapack.h"

NB_MODULE(NUMR_MODULE, module) {
  numr::DefineTargets(module);
  module.def("install_lapack", [](const char* name, nanobind::capsule routine) {
    numr::lapack::Install(name, routine.data());
  });
}
