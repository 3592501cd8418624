// The searching family's entry points. Indices and counts are int32 or int64. A `batch` numbers its
// operands in the order in which they are listed here.
#pragma once

#include <span>

#include "common/broadcast.h"
#include "common/dtype.h"
#include "common/shapes.h"
#include "common/workers.h"

namespace numr {

// The items of the batch are single queries.
struct SearchProblem {
  DType dtype;
  bool right;  // whether a query goes after the entries that it ties with
  Input table;
  Input queries;
  Input sorter;  // optional: signed positions in the table, which wrap once and are then clamped
  int64_t table_length;
  int64_t sorted_length;  // the sorter's if there is one, and otherwise the table's
  Output positions;
};
void SearchSorted(const SearchProblem& problem, const Broadcast& batch, const Workers& workers);

// Every output is optional. The three of `size` entries per row are cut short or padded.
struct UniqueProblem {
  DType dtype;
  bool equal_nan;
  bool pad;  // otherwise only the values are padded, which JAX may check for NaNs
  int64_t rows, length, size;
  Input input;
  Output values, first_indices, inverse, counts, distinct;
};
void Unique(const UniqueProblem& problem, const Workers& workers);

// Where a kernel writes one coordinate of each position: at every `stride`th element.
struct Coordinates {
  std::span<const Output> axes;  // null for an unwanted axis
  int64_t stride;
};

// `extents` and `fills` have one entry per axis, of the coordinates' type.
struct NonzeroProblem {
  DType dtype;
  bool pad;
  int64_t length, size;
  Input input, extents, fills;
  Coordinates coordinates;
  Output counts;  // optional
};
void Nonzero(const NonzeroProblem& problem, const Broadcast& batch, const Workers& workers);

void CountNonzero(DType dtype, AxisShape shape, Input input, Output counts, const Workers& workers);

// The items of the batch are single indices. All arrays have `dtype`.
void UnravelIndex(DType dtype, Input indices, Input extents, Coordinates coordinates,
                  const Broadcast& batch, const Workers& workers);

// Negative ids count as 0, and those past the last bin are dropped.
struct BincountProblem {
  DType id_dtype;
  DType dtype;  // of the weights and the totals: 4 or 8 bytes
  int64_t length, bins;
  Input ids;
  Input weights;  // optional
  Output totals;
};
void Bincount(const BincountProblem& problem, const Broadcast& batch, const Workers& workers);

void Where(DType condition_dtype, Input condition, Input x, Input y, Output out,
           const Broadcast& batch, const Workers& workers);

}  // namespace numr
