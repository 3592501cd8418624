// The Python module of the CUDA kernels. Besides their targets, it plans calls (see workers.h).
#include "handlers/module.h"

#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "cuda/workers.h"

namespace numr {
namespace {

using Types = std::vector<std::pair<std::string, std::vector<int64_t>>>;  // dtype and shape
using AttributeLists = std::map<std::string, std::vector<int64_t>>;

class PlannedCall final : public Call {
 public:
  PlannedCall(const Types& operands, const Types& results, const AttributeLists& attributes)
      : operands_(operands), results_(results), attributes_(attributes) {}

  int operand_count() const override { return operands_.size(); }
  Array Operand(int position) const override { return Describe(operands_.at(position)); }
  int64_t Attribute(std::string_view name) const override { return Attributes(name).front(); }
  Dims Attributes(std::string_view name) const override {
    return attributes_.at(std::string(name));
  }
  const Workers& workers() const override { return workers_; }

 private:
  int result_count() const override { return results_.size(); }
  Array PresentResult(int slot) const override { return Describe(results_.at(slot)); }

  static Array Describe(const Types::value_type& type) {
    return {DTypeNamed(type.first), type.second, Workers::Nowhere()};
  }

  const Types &operands_, &results_;
  const AttributeLists& attributes_;
  Workers workers_;
};

// The bytes of workspace that the call needs, or the reason to leave it to stock JAX.
std::variant<int64_t, std::string> Plan(const std::string& name, const Types& operands,
                                        const Types& results, const AttributeLists& attributes) {
  const auto target = std::ranges::find(Targets(), name, &Target::name);
  Require(target != Targets().end(), "there is no such target");
  const PlannedCall call(operands, results, attributes);
  try {
    target->handler(call);
  } catch (const Declined& declined) {
    return declined.what();
  }
  return call.workers().peak_bytes();
}

}  // namespace
}  // namespace numr

NB_MODULE(NUMR_MODULE, module) {
  numr::DefineTargets(module);
  module.def("plan", &numr::Plan);
  module.def("probe", &numr::ProbeDevice);
}
