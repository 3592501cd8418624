// The Python module of one instruction set's kernels.
#include <nanobind/nanobind.h>

#include "cpu/solve/lapack.h"
#include "handlers/call.h"

NB_MODULE(NUMR_MODULE, module) {
  module.def("targets", [] {
    nanobind::dict targets;
    for (const numr::Target& target : numr::Targets()) {
      targets[target.name] = nanobind::capsule(target.entry);
    }
    return targets;
  });
  module.def("install_lapack", [](const char* name, nanobind::capsule routine) {
    numr::lapack::Install(name, routine.data());
  });
}
