#pragma once

#include "common/dtype.h"
#include "common/shapes.h"

namespace numr {

// out[o, i, c] = in[o, position(indices[o, i, c]), c], where `indices` has `count` entries per row.
// `out` may be `indices`.
template <typename T, typename Index, typename Position>
void GatherAlongRows(const T* in, AxisShape shape, const Index* indices, int64_t count,
                     Position position, T* out) {
  for (int64_t o = 0; o < shape.outer; ++o, in += shape.slab()) {
    if (shape.inner == 1) {
#pragma GCC unroll 4
      for (int64_t i = 0; i < count; ++i) *out++ = in[position(*indices++)];
    } else {
      for (int64_t i = 0; i < count; ++i) {
        for (int64_t c = 0; c < shape.inner; ++c)
          *out++ = in[position(*indices++) * shape.inner + c];
      }
    }
  }
}

}  // namespace numr
