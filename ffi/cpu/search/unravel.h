#pragma once

#include "common/search_problems.h"
#include "cpu/parallel.h"

namespace numr {

// Writes the coordinates of `count` flat indices from entry `first` of `out` on, as
// jnp.unravel_index does: negative indices count from the end, and the rest are clamped.
// Extents below 1 count as 1. `T` is a 32- or 64-bit integer.
template <typename T>
void Unravel(const T* indices, int64_t count, const T* extents, Coordinates out, int64_t first);

}  // namespace numr
