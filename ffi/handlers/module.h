#pragma once

#include <nanobind/nanobind.h>

#include "handlers/call.h"

namespace numr {

// Gives a back end's Python module the function `targets`, from names to what JAX registers.
inline void DefineTargets(nanobind::module_& module) {
  module.def("targets", [] {
    nanobind::dict targets;
    for (const Target& target : Targets()) targets[target.name] = nanobind::capsule(target.entry);
    return targets;
  });
}

}  // namespace numr
