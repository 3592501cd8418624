// The sorting family's FFI targets. Both take an array and give (values, indices).
#include "common/sort_problem.h"
#include "handlers/call.h"

namespace numr {
namespace {

SortProblem ReadProblem(const Call& call, bool total_order, std::optional<int64_t> keep) {
  const Array input = call.Operand(0);
  const int64_t trailing = call.Attribute("trailing");
  const AxisShape shape = input.Rows(trailing);
  SortProblem problem{input.dtype,
                      {call.Attribute("descending") != 0, total_order},
                      shape,
                      keep.value_or(shape.length),
                      input.elements(),
                      {},
                      {}};
  Require(0 <= problem.keep && problem.keep <= shape.length, "k is out of range");
  const auto values = call.Result(0), indices = call.Result(1);
  Require(values || indices, "no result is wanted");
  if (values) {
    Require(values->dtype == input.dtype && values->Rows(trailing) == problem.output_shape(),
            "the values do not match the input");
    problem.values = values->elements();
  }
  if (indices) {
    Require(indices->holds_indices() && indices->Rows(trailing) == problem.output_shape(),
            "the indices do not match the input");
    Require(shape.length == 0 || uint64_t(shape.length - 1) <= indices->dtype.largest_integer(),
            "the axis is too long for the index dtype");
    problem.indices = indices->elements();
  }
  return problem;
}

void HandleSort(const Call& call) { Sort(ReadProblem(call, false, std::nullopt), call.workers()); }

void HandleTopK(const Call& call) {
  const SortProblem problem = ReadProblem(call, true, call.Attribute("k"));
  Require(problem.indices.bytes != 8 && problem.shape.length <= int64_t{1} << 31,
          "top_k gives int32 indices");
  TopK(problem, call.workers());
}

const Registration<HandleSort> kSort("numr_sort");
const Registration<HandleTopK> kTopK("numr_top_k");

}  // namespace
}  // namespace numr
