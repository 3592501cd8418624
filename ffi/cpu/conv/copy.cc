// Every change of layout or dtype in a convolution goes through here. Axes are merged where both
// sides allow, and the two innermost become either rows to copy or a matrix to transpose.
#include <algorithm>

#include "common/narrow_float.h"
#include "cpu/conv/conv.h"
#include "cpu/transpose.h"

namespace numr {
namespace {

struct CopyAxis {
  int64_t size = 1, from = 0, to = 0;
  bool gaps_are_idle = false;
};

template <int kCount, int kFirst>
constexpr int SpreadOverEvenLanes(int lane) {
  return lane % 2 ? kCount + lane : kFirst + lane / 2;
}

template <typename From, typename To, typename Convert>
NUMR_INLINE void CopyRows(const From* from, To* to, CopyAxis rows, CopyAxis row, Convert convert) {
  // Whole steps only, the last going back to fit: short rows cannot afford a scalar tail.
  const auto in_steps = [&]<int kStep, int kStride>() NUMR_INLINE_LAMBDA {
    for (int64_t r = 0; r < rows.size; ++r, from += rows.from, to += rows.to) {
      const auto step = [&](int64_t at) NUMR_INLINE_LAMBDA {
        if constexpr (std::is_same_v<From, To> && kStride == 1) {
          Store(to + at, Load<To, kStep>(from + at));
        } else if constexpr (std::is_same_v<From, To> && kStride == 2) {
          const auto low = Load<To, kStep>(from + 2 * at),
                     high = Load<To, kStep>(from + 2 * at + kStep - 1);
          Store(to + at, Shuffle<[](int i) { return 2 * i + (2 * i >= kStep); }>(low, high));
        } else {
#pragma omp simd
          for (int i = 0; i < kStep; ++i) to[at + i] = convert(from[(at + i) * kStride]);
        }
      };
      for (int64_t at = 0; at + kStep < row.size; at += kStep) step(at);
      step(row.size - kStep);
    }
  };
  constexpr int kLong = kVectorBytes / std::min(sizeof(From), sizeof(To));
  constexpr int kShort = std::max<int>(kLong / 2, 2), kShortest = 4;
  if (row.to == 1 && row.size >= kLong && row.from <= 2) {
    row.from == 1   ? in_steps.template operator()<kLong, 1>()
    : row.from == 2 ? in_steps.template operator()<kLong, 2>()
                    : in_steps.template operator()<kLong, 0>();
  } else if (row.to == 1 && row.size >= kShort && row.from == 1) {
    in_steps.template operator()<kShort, 1>();
  } else if (row.to == 1 && row.size >= 2 * kShortest && row.from == 1) {
    in_steps.template operator()<2 * kShortest, 1>();
  } else if (row.to == 1 && row.size >= kShortest && row.from == 1) {
    in_steps.template operator()<kShortest, 1>();
  } else if (std::is_same_v<From, To> && row.gaps_are_idle && row.to == 2 && row.from == 1 &&
             row.size > kLanes<To>) {
    // Whole vectors are stored, with the elements between written back as they were.
    constexpr int kHalf = kLanes<To> / 2;
    for (int64_t r = 0; r < rows.size; ++r, from += rows.from, to += rows.to) {
      int64_t i = 0;
      for (; i + kLanes<To> < row.size; i += kLanes<To>) {
        const Vec<To> v = Load(reinterpret_cast<const To*>(from) + i);
        Unroll<2>([&](auto half) NUMR_INLINE_LAMBDA {
          To* const at = to + 2 * i + half * kLanes<To>;
          Store(at, Shuffle<SpreadOverEvenLanes<kLanes<To>, half * kHalf>>(v, Load(at)));
        });
      }
      for (; i < row.size; ++i) to[2 * i] = convert(from[i]);
    }
  } else {
    if (row.size < kShort && rows.size > row.size) std::swap(rows, row);
    for (int64_t r = 0; r < rows.size; ++r, from += rows.from, to += rows.to) {
#pragma GCC unroll 4
      for (int64_t i = 0; i < row.size; ++i) to[i * row.to] = convert(from[i * row.from]);
    }
  }
}

// `columns` is contiguous in the source, and `rows` in the destination.
template <typename From, typename To, typename Convert>
NUMR_INLINE void CopyTransposed(const From* from, To* to, CopyAxis rows, CopyAxis columns,
                                Convert convert) {
  if constexpr (std::is_same_v<From, To>) {
    Transpose(from, rows.from, rows.size, columns.size, to, columns.to);
  } else {
    // The float32 side is transposed, by way of a tile, and the narrow side converted in rows.
    constexpr int64_t kTile = 64;
    float tile[kTile * kTile];
    for (int64_t r = 0; r < rows.size; r += kTile) {
      for (int64_t c = 0; c < columns.size; c += kTile) {
        const int64_t height = std::min(kTile, rows.size - r),
                      width = std::min(kTile, columns.size - c);
        const From* const source = from + r * rows.from + c;
        To* const target = to + c * columns.to + r;
        if constexpr (std::is_same_v<To, float>) {
          CopyRows(source, tile, {height, rows.from, kTile}, {width, 1, 1}, convert);
          Transpose<float>(tile, kTile, height, width, target, columns.to);
        } else {
          Transpose<float>(source, rows.from, height, width, tile, kTile);
          CopyRows(tile, target, {width, kTile, columns.to}, {height, 1, 1}, convert);
        }
      }
    }
  }
}

template <typename From, typename To, typename Convert>
void CopyAxes(const From* from, To* to, const CopyAxis* axes, bool transposes, Convert convert) {
  for (int64_t i = 0; i < axes[4].size; ++i) {
    for (int64_t j = 0; j < axes[3].size; ++j) {
      for (int64_t k = 0; k < axes[2].size; ++k) {
        const From* const source = from + i * axes[4].from + j * axes[3].from + k * axes[2].from;
        To* const target = to + i * axes[4].to + j * axes[3].to + k * axes[2].to;
        transposes ? CopyTransposed(source, target, axes[0], axes[1], convert)
                   : CopyRows(source, target, axes[1], axes[0], convert);
      }
    }
  }
}

}  // namespace

void Copy(const View& from, const View& to, const Extents& extents) {
  CopyAxis axes[kConvAxes];  // innermost in the destination first
  int rank = 0;
  for (int axis = kConvAxes; axis-- > 0;) {
    if (extents[axis] <= 0) return;
    if (extents[axis] == 1) continue;
    int at = rank++;
    for (; at > 0 && axes[at - 1].to > to.strides[axis]; --at) axes[at] = axes[at - 1];
    axes[at] = {extents[axis], from.strides[axis], to.strides[axis], to.gaps_are_idle};
  }
  int last = 0;
  for (int i = 1; i < rank; ++i) {
    const CopyAxis next = std::exchange(axes[i], {});
    if (next.from == axes[last].from * axes[last].size &&
        next.to == axes[last].to * axes[last].size) {
      axes[last].size *= next.size;
    } else {
      axes[++last] = next;
    }
  }
  CopyAxis* const contiguous =
      std::find_if(axes, axes + last + 1, [](CopyAxis a) { return a.from == 1; });
  const bool transposes = axes[0].to == 1 && axes[0].from > 2 && contiguous <= axes + last;
  if (transposes) std::rotate(axes + 1, contiguous, contiguous + 1);

  const auto same = [](auto value) { return value; };
  if (from.dtype.bytes == 8)
    return CopyAxes(from.as<double>(), to.as<double>(), axes, transposes, same);
  if (IsBFloat16(from) && IsBFloat16(to))
    return CopyAxes(from.as<BFloat16>(), to.as<BFloat16>(), axes, transposes, same);
  if (from.dtype == to.dtype)
    return CopyAxes(from.as<float>(), to.as<float>(), axes, transposes, same);
  const bool widens = from.dtype.bytes < 4;
  VisitNarrowFloat((widens ? from : to).dtype, [&]<typename Bits>(auto format) {
    widens ? CopyAxes(from.as<Bits>(), to.as<float>(), axes, transposes,
                      [format](Bits bits) { return format.Decode(bits); })
           : CopyAxes(from.as<float>(), to.as<Bits>(), axes, transposes,
                      [format](float x) { return Bits(format.Encode(x)); });
  });
}

void FillWithZeros(const View& to, const Extents& extents) {
  float narrow = 0;
  double wide = 0;
  Copy(to.dtype.bytes == 8 ? View::Of(&wide, {}) : View::Of(&narrow, {}), to, extents);
}

}  // namespace numr
