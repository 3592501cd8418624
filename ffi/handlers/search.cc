// The searching family's FFI targets.
#include <algorithm>
#include <limits>
#include <vector>

#include "common/search_problems.h"
#include "handlers/call.h"

namespace numr {
namespace {

void RequireIndices(const Array& array, int64_t greatest) {
  Require(array.holds_indices() && uint64_t(greatest) <= array.dtype.largest_integer(),
          "a result's dtype cannot hold the indices");
}

// (table, queries[, sorter]) -> positions
void HandleSearchSorted(const Call& call) {
  const Array table = call.Operand(0), queries = call.Operand(1), positions = call.OnlyResult();
  const int64_t length = table.Rows().length;
  SearchProblem problem{
      table.dtype, call.Attribute("right") != 0, table.elements(), queries.elements(), {}, length,
      length,      positions.elements()};
  const bool has_sorter = call.operand_count() > 2;
  const Array sorter = has_sorter ? call.Operand(2) : table;
  if (has_sorter) {
    problem.sorter = sorter.elements();
    problem.sorted_length = sorter.Rows().length;
    Require(sorter.holds_indices() && (length > 0 || problem.sorted_length == 0),
            "the sorter does not fit the table");
  }
  Require(queries.dtype == table.dtype, "the queries and the table differ in dtype");
  RequireIndices(positions, problem.sorted_length);
  SearchSorted(problem, call.BatchOf({positions, 0}, {{table, 1}, {queries, 0}, {sorter, 1}}),
               call.workers());
}

// input -> (values, first indices, inverse, counts, number of distinct values)
void HandleUnique(const Call& call) {
  const Array input = call.Operand(0);
  const AxisShape shape = input.Rows();
  const int64_t size = call.Attribute("size");
  Require(shape.length > 0 && size >= 0, "the input is empty, or the size negative");
  int index_bytes = 0;
  const auto output = [&](int position, int64_t per_row) {
    const auto result = call.Result(position);
    if (!result) return Output();
    Require(result->size() == shape.outer * per_row, "a result has the wrong size");
    if (position == 0) {
      Require(result->dtype == input.dtype, "the values and the input differ in dtype");
    } else {
      RequireIndices(*result, shape.length);
      Require(!index_bytes || index_bytes == result->dtype.bytes, "the indices differ in dtype");
      index_bytes = result->dtype.bytes;
    }
    return result->elements();
  };
  Unique({input.dtype, call.Attribute("equal_nan") != 0, call.Attribute("pad") != 0, shape.outer,
          shape.length, size, input.elements(), output(0, size), output(1, size),
          output(2, shape.length), output(3, size), output(4, 1)},
         call.workers());
}

// Results from `first` on, one per entry of `extents`, which must all be like it in dtype and like
// each other in shape. Returns them, and one that is wanted.
std::pair<std::vector<Output>, std::optional<Array>> ReadAxes(const Call& call, int first,
                                                              int64_t count, const Array& extents) {
  Require(extents.holds_indices() && count < 63, "the extents are not indices, or are too many");
  std::vector<Output> axes(count);
  std::optional<Array> model;
  for (int64_t axis = 0; axis < count; ++axis) {
    const auto result = call.Result(first + axis);
    if (!result) continue;
    Require(
        result->dtype == extents.dtype && (!model || std::ranges::equal(model->dims, result->dims)),
        "the coordinates differ in shape or dtype");
    model = result;
    axes[axis] = result->elements();
  }
  return {std::move(axes), model};
}

// (input, extents, fills) -> (count, one array per axis, or one with a column per axis)
void HandleNonzero(const Call& call) {
  const Array input = call.Operand(0), extents = call.Operand(1), fills = call.Operand(2);
  const int64_t length = input.Rows().length, rank = extents.Rows().length;
  const bool stacked = call.Attribute("stacked");
  Require(rank > 0 && fills.dtype == extents.dtype && fills.Rows().length == rank,
          "the fills do not match the extents");
  RequireIndices(extents, length);
  auto [axes, model] = ReadAxes(call, 1, stacked ? 1 : rank, extents);
  const auto counts = call.Result(0);
  Require(counts || model, "no result is wanted");
  const Batched result = model ? Batched{*model, 1 + stacked} : Batched{*counts, 0};
  const Broadcast batch = call.BatchOf(result, {{input, 1}, {extents, 1}, {fills, 1}});
  Require(!counts || (counts->dtype == extents.dtype && counts->size() == batch.size()),
          "the counts do not match the batch");
  Require(!stacked || !model || model->dims.back() == rank, "the result needs a column per axis");
  while (std::ssize(axes) < rank) axes.push_back(axes.back() + 1);
  Nonzero({input.dtype,
           call.Attribute("pad") != 0,
           length,
           model ? model->Rows(stacked).length : 0,
           input.elements(),
           extents.elements(),
           fills.elements(),
           {axes, stacked ? rank : 1},
           counts ? counts->elements() : Output()},
          batch, call.workers());
}

// input -> counts, along the axis that `trailing` others follow
void HandleCountNonzero(const Call& call) {
  const Array input = call.Operand(0), counts = call.OnlyResult();
  const int64_t trailing = call.Attribute("trailing");
  const AxisShape shape = input.Rows(trailing);
  Require(counts.Rows(trailing) == shape.WithLength(1), "the counts do not match the input");
  RequireIndices(counts, shape.length);
  CountNonzero(input.dtype, shape, input.elements(), counts.elements(), call.workers());
}

// (indices, extents) -> one array per axis
void HandleUnravelIndex(const Call& call) {
  const Array indices = call.Operand(0), extents = call.Operand(1);
  const auto [axes, model] = ReadAxes(call, 0, extents.Rows().length, extents);
  Require(model && indices.dtype == extents.dtype, "no result is wanted, or the dtypes differ");
  UnravelIndex(indices.dtype, indices.elements(), extents.elements(), {axes, 1},
               call.BatchOf({*model, 0}, {{indices, 0}, {extents, 1}}), call.workers());
}

// (ids[, weights]) -> totals
void HandleBincount(const Call& call) {
  const Array ids = call.Operand(0), totals = call.OnlyResult();
  const bool weighted = call.operand_count() > 1;
  const Array weights = weighted ? call.Operand(1) : ids;
  const int64_t length = ids.Rows().length, bins = totals.Rows().length;
  Require(!ids.dtype.is_float() && bins <= std::numeric_limits<int32_t>::max(),
          "the ids are not integers, or the bins are too many");
  Require(weighted ? weights.dtype == totals.dtype && totals.dtype.bytes >= 4 &&
                         weights.Rows().length == length
                   : totals.holds_indices(),
          "the weights do not match the ids and the totals");
  Bincount({ids.dtype, totals.dtype, length, bins, ids.elements(),
            weighted ? weights.elements() : Output(), totals.elements()},
           call.BatchOf({totals, 1}, {{ids, 1}, {weights, 1}}), call.workers());
}

// (condition, x, y) -> selection
void HandleWhere(const Call& call) {
  const Array condition = call.Operand(0), x = call.Operand(1), y = call.Operand(2);
  const Array out = call.OnlyResult();
  Require(x.dtype == out.dtype && y.dtype == out.dtype, "x, y and the result differ in dtype");
  Where(condition.dtype, condition.elements(), x.elements(), y.elements(), out.elements(),
        call.BatchOf({out, 0}, {{condition, 0}, {x, 0}, {y, 0}}), call.workers());
}

const Registration<HandleSearchSorted> kSearchSorted("numr_searchsorted");
const Registration<HandleUnique> kUnique("numr_unique");
const Registration<HandleNonzero> kNonzero("numr_nonzero");
const Registration<HandleCountNonzero> kCountNonzero("numr_count_nonzero");
const Registration<HandleUnravelIndex> kUnravelIndex("numr_unravel_index");
const Registration<HandleBincount> kBincount("numr_bincount");
const Registration<HandleWhere> kWhere("numr_where");

}  // namespace
}  // namespace numr
