// The sorting family's entry points.
#pragma once

#include "common/dtype.h"
#include "common/key_order.h"
#include "common/shapes.h"
#include "common/workers.h"

namespace numr {

// Ranks each row of `input` and writes its first `keep` elements. Ties stay in input order.
struct SortProblem {
  DType dtype;
  Order order;
  AxisShape shape;
  int64_t keep;  // below shape.length only in a total order
  Input input;
  Output values;   // optional; the input's own bit patterns
  Output indices;  // optional; int32 or int64 positions in the row

  bool merges() const { return dtype.is_float() && !order.total; }  // as in KeyOrder
  AxisShape output_shape() const { return shape.WithLength(keep); }

  // The same problem on `count` slabs, from slab `first` on.
  SortProblem Slabs(int64_t first, int64_t count) const {
    SortProblem part = *this;
    part.shape.outer = count;
    part.input = input + first * shape.slab();
    part.values = values + first * output_shape().slab();
    part.indices = indices + first * output_shape().slab();
    return part;
  }
};

void Sort(const SortProblem& problem, const Workers& workers);

// The same result as Sort, faster where `keep` is small. Needs a total order and int32 indices.
void TopK(const SortProblem& problem, const Workers& workers);

}  // namespace numr
