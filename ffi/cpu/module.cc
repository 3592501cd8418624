// The Python module of one instruction set's kernels.
#include <nanobind/nanobind.h>

#include "cpu/call.h"

NB_MODULE(NUMR_MODULE, module) {
  module.def("targets", [] {
    nanobind::dict targets;
    for (const numr::Target& target : numr::Targets()) {
      targets[target.name] = nanobind::capsule(target.handler);
    }
    return targets;
  });
}
