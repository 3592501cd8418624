#pragma once

#include "cpu/simd.h"

namespace numr {

// For i in [0, count): write(i, cursors[bin_of(i)]++).
//
// Done one element at a time, each load waits behind stores whose addresses are not yet known.
// Doing each step for a batch before the next takes nearly half the time on Zen 3.
template <typename Cursor, typename BinOf, typename Write>
NUMR_INLINE void ScatterToBins(int64_t count, Cursor* cursors, BinOf bin_of, Write write) {
  constexpr int kBatch = 8;  // as many as stay in general registers
  int64_t i = 0;
  for (; i + kBatch <= count; i += kBatch) {
    size_t places[kBatch];
    Unroll<kBatch>([&](auto j) NUMR_INLINE_LAMBDA { places[j] = bin_of(i + j); });
    Unroll<kBatch>([&](auto j) NUMR_INLINE_LAMBDA { places[j] = cursors[places[j]]++; });
    Unroll<kBatch>([&](auto j) NUMR_INLINE_LAMBDA { write(i + j, places[j]); });
  }
  for (; i < count; ++i) write(i, size_t(cursors[bin_of(i)]++));
}

}  // namespace numr
