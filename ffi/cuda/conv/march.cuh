// The common depthwise windows, 3x3 to 9x9 without stride or dilation. A thread marches down a band
// of a few columns, with a whole window of weights, or of their gradients, in registers. So every
// input is loaded and converted once per band, and most instructions are multiply-adds.
#pragma once

#include "cuda/conv/passes.cuh"

namespace numr {

inline constexpr int kBand = 4;  // columns
inline constexpr int kMarchThreads = 128;

// Blocks, such that the registers hold that many weights without spilling.
constexpr int LeastMarching(int weights) { return weights > 49 ? 3 : weights > 25 ? 4 : 5; }

// Some columns of an image's rows, which are loaded one row ahead of their use.
template <typename T, int kColumns>
class RowReader {
 public:
  using Row = T::Real[kColumns][T::kGroups];

  // `mask` has a bit for each column that exists.
  NUMR_DEVICE RowReader(const T::Stored* first, const Strides& strides, uint32_t mask)
      : at_(first), strides_(strides), mask_(mask) {}

  NUMR_DEVICE void LoadNext(bool exists) {
    if (exists) {
      LoadSpaced<T>(loaded_, at_, strides_.along, mask_);
    } else {
#pragma unroll
      for (auto& stack : loaded_) stack = {};
    }
    at_ += strides_.across;
  }

  NUMR_DEVICE void Decode(T::Format format, Row& row) const {
#pragma unroll
    for (int j = 0; j < kColumns * T::kGroups; ++j)
      row[j / T::kGroups][j % T::kGroups] =
          T::Value(format, loaded_[j / T::kGroups], j % T::kGroups);
  }

 private:
  const T::Stored* at_;
  const Strides& strides_;
  const uint32_t mask_;
  T::Held loaded_[kColumns] = {};
};

// The rows of `bands` bands in all, cut into legs. A leg repeats taps - 1 rows of the one before,
// so legs are only as many as keep the GPU evenly busy.
inline Spans Legs(int64_t rows, int taps, int64_t bands) {
  return {1, rows, std::min(CeilDiv(kResidentThreads, bands), CeilDiv(rows, 4 * (taps - 1))), 1};
}

// Calls visit.operator()<Tile, taps>(format), or returns false if the problem is not one to march.
template <typename Visitor>
bool VisitMarch(const ConvProblem& p, Visitor visit) {
  constexpr int64_t kLeastPlanarWidth = 24;  // on narrower planes, a warp loads from too many lines
  const ConvGeometry& g = p.geometry;
  const int64_t taps = g.rows.taps, bytes = p.x.dtype.bytes;
  if (g.in_channels * g.out_channels > 1 || !IsPlain(g.rows) || !IsPlain(g.columns) ||
      g.columns.taps != taps || taps % 2 == 0 || taps < 3 || taps > 9 ||
      (bytes != 2 && bytes != 4) || p.y.dtype != p.x.dtype ||
      (!ChannelsAreAdjacent(p) && g.columns.output < kLeastPlanarWidth)) {
    return false;
  }
  VisitFormat(p.x.dtype, [&]<typename Format>(Format format) {
    if constexpr (constexpr int kBytes = sizeof(typename Format::Stored);
                  kBytes == 2 || kBytes == 4) {
      using Single = Tile<Format, 1, 1>;
      // Pairs double the bytes in flight, which only small windows need and have registers for.
      if (taps == 3 && CanPairGroups(p))
        return visit.template operator()<Tile<Format, 2, 1>, 3>(format);
      if (taps == 3) return visit.template operator()<Single, 3>(format);
      if (taps == 5) return visit.template operator()<Single, 5>(format);
      if (taps == 7) return visit.template operator()<Single, 7>(format);
      visit.template operator()<Single, 9>(format);
    }
  });
  return true;
}

}  // namespace numr
