// Processors have no vector integer division. For 31-bit operands, a multiplication by the
// reciprocal in float64 is exact, so only blocks that hold larger indices are divided one by one.
//
// The complement of a negative index is its distance from the end, whose coordinates mirror its
// own.
#include "cpu/search/unravel.h"

#include <algorithm>
#include <limits>
#include <variant>

#include "cpu/simd.h"

namespace numr {
namespace {

constexpr int64_t kBlock = 512;

template <typename T>
NUMR_INLINE T SignOf(T index) {
  return std::is_signed_v<T> ? index >> (kBitsOf<T> - 1) : 0;
}

// `Rest` is int32_t or uint64_t, and holds `last`.
template <typename Rest, typename T>
void UnravelBlock(const T* indices, int64_t count, const T* extents, Rest last, Coordinates out,
                  int64_t first) {
  Rest rest[kBlock];
  T strided[kBlock];
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) rest[i] = Min(Rest(indices[i] ^ SignOf(indices[i])), last);
  for (size_t axis = out.axes.size(); axis-- > 0;) {
    const T extent = std::max<T>(extents[axis], 1);
    T* const target = (out.axes[axis] + first * out.stride).template as<T>();
    T* const coordinates = target && out.stride == 1 ? target : strided;
    const auto divide = [&](auto quotient_of) {
#pragma omp simd
      for (int64_t i = 0; i < count; ++i) {
        const Rest quotient = quotient_of(rest[i]), remainder = rest[i] - quotient * Rest(extent);
        const T sign = SignOf(indices[i]);
        coordinates[i] = (T(remainder) ^ sign) + (extent & sign);
        rest[i] = quotient;
      }
    };
    if (axis == 0) {
      divide([](Rest) { return Rest{0}; });
    } else if constexpr (sizeof(Rest) == 4) {
      divide([reciprocal = 1.0 / extent](Rest x) { return Rest((x + 0.5) * reciprocal); });
    } else {
      divide([extent](Rest x) { return x / Rest(extent); });
    }
    if (target && out.stride > 1) {
      for (int64_t i = 0; i < count; ++i) target[i * out.stride] = strided[i];
    }
  }
}

}  // namespace

template <typename T>
void Unravel(const T* indices, int64_t count, const T* extents, Coordinates out, int64_t first) {
  constexpr uint64_t kSmall = std::numeric_limits<int32_t>::max();
  uint64_t total = 1;
  bool overflows = false;
  for (size_t axis = 0; axis < out.axes.size(); ++axis) {
    overflows |= __builtin_mul_overflow(total, uint64_t(std::max<T>(extents[axis], 1)), &total);
  }
  const uint64_t last = overflows ? ~uint64_t{0} : total - 1;
  for (int64_t at = 0; at < count; at += kBlock) {
    const int64_t size = std::min(kBlock, count - at);
    const T* const block = indices + at;
    Unsigned<T> any = 0;
    if constexpr (!std::is_same_v<T, int32_t>) {
      for (int64_t i = 0; i < size; ++i) any |= block[i] ^ SignOf(block[i]);
    }
    any <= kSmall
        ? UnravelBlock<int32_t>(block, size, extents, std::min(last, kSmall), out, first + at)
        : UnravelBlock<uint64_t>(block, size, extents, last, out, first + at);
  }
}

template void Unravel(const int32_t*, int64_t, const int32_t*, Coordinates, int64_t);
template void Unravel(const int64_t*, int64_t, const int64_t*, Coordinates, int64_t);

void UnravelIndex(DType dtype, Input indices, Input extents, Coordinates coordinates,
                  const Broadcast& batch, const Workers& workers) {
  if (batch.size() == 0) return;
  const int64_t run = batch.Run(0), rank = coordinates.axes.size();
  VisitInteger(dtype, [&]<typename T>() {
    if constexpr (sizeof(T) >= 4) {
      const auto body = [&](std::monostate, int64_t i, Workers within) {
        const auto items = batch.Items(i * run);
        ParallelRanges(within, run, kBlock, [&](int64_t begin, int64_t end) {
          Unravel(indices.as<T>() + items[0] + begin, end - begin,
                  extents.as<T>() + items[1] * rank, coordinates, i * run + begin);
        });
      };
      ParallelRows<std::monostate>(workers, batch.size() / run, (run + 20) * rank, body);
    }
  });
}

}  // namespace numr
