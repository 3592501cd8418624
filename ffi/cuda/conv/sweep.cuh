// How threads move over a convolution with few channels per group, in any pass and any layout.
//
// A thread takes a strip: kStrip outputs that are evenly spaced *along* one spatial axis. The taps
// of that axis fall into combs, spaced so that tap m of a comb and output r of a strip meet at the
// (m + r)th of a few evenly spaced inputs. Those are loaded once, into registers, for all the
// products. Strides and both dilations only change the spacings. The other axis is walked *across*,
// tap by tap.
//
// Neighbouring threads take what is adjacent in memory: channels, or else columns, with strips
// running down the rows. In a single row they take neighbouring outputs, with their strips
// interleaved. If that row is aligned and has no stride or dilation, strips are instead runs of
// it, and *packed*: they move four elements at a time, and combs start where a pack does, on
// absent taps.
#pragma once

#include "common/conv_problem.h"
#include "cuda/conv/formats.cuh"
#include "cuda/indexing.cuh"

namespace numr {

inline constexpr int kStrip = 8, kRowPack = 4;

struct TileShape {
  int groups, filters, most_taps;
  bool packed;
};

// What a thread computes side by side: adjacent groups, or filters that share their inputs.
template <typename FormatType, int kGroupCount, int kFilterCount, bool kIsPacked = false>
struct Tile {
  using Format = FormatType;
  using Stored = Format::Stored;
  using Real = Format::Real;
  // One element of each group, in memory and in registers. Narrow ones are held as a whole word,
  // or the compiler spends instructions on packing and splitting them.
  static constexpr bool kNarrow = sizeof(Stored) < sizeof(uint32_t);
  using Stack = std::conditional_t<kNarrow, std::conditional_t<kGroupCount == 1, Stored, uint32_t>,
                                   Pack<Stored, kGroupCount>>;
  using Held = std::conditional_t<kNarrow, uint32_t, Stack>;
  static constexpr int kGroups = kGroupCount, kFilters = kFilterCount, kWidth = kGroups * kFilters;
  static constexpr bool kPacked = kIsPacked;
  static constexpr int kMostTaps =
      !kPacked && (kFilters > 1 || sizeof(Real) == 8) ? 4 : 8;  // that the registers hold
  static constexpr TileShape kShape{kGroups, kFilters, kMostTaps, kPacked};
  static constexpr int kLeastResident = kWidth * sizeof(Real) <= 4   ? 4
                                        : kWidth * sizeof(Real) <= 8 ? 3
                                                                     : 2;

  NUMR_DEVICE static Real Value(Format format, Held stack, int group) {
    if constexpr (kNarrow) {
      return format.Decode(stack >> group * kBitsOf<Stored>);
    } else {
      return format.Decode(stack.at[group]);
    }
  }
};

struct Strides {
  int64_t image;  // of weights: from one set to the next
  int32_t filter, group, channel, along, across;
};

struct SweptAxis {
  // The input that an output's tap reads, or false if it falls between two.
  NUMR_DEVICE bool Locate(int output_index, int tap, int& input_index) const {
    const auto [quotient, remainder] =
        spread.Divide(output_index * stride + tap * dilation + origin);
    input_index = quotient - origin_inputs;
    return remainder == 0;
  }

  int32_t input, output, taps, stride, dilation;
  int32_t origin, origin_inputs;  // shift positions by whole inputs, so that none is negative
  Divisor<int32_t> spread;
};

SweptAxis Swept(const SpatialAxis& axis);

struct Sweep {
  enum Strips { kAnywhere, kConsecutive };  // the second makes them runs of a row
  Sweep(const ConvProblem& problem, TileShape tile, Strips strips = kAnywhere,
        int widest_slice = kWarp);

  struct Comb {
    int first_tap, taps;
    uint32_t present;  // a bit for each tap
  };
  template <typename T>
  NUMR_DEVICE Comb CombAt(int number) const {
    if constexpr (T::kPacked) {
      const int first = number * T::kMostTaps - absent_taps,
                taps = min(along.taps - first, T::kMostTaps);
      return {first, taps, (1u << taps) - (1u << max(-first, 0))};
    }
    const auto [part, phase] = tap_step.Divide(number);
    const int first = part * T::kMostTaps * tap_step.value() + phase;
    return {first, min(tap_step.Divide(along.taps - 1 - first).quotient + 1, T::kMostTaps), ~0u};
  }

  // Bit n says whether input `first` + n * input_step exists.
  NUMR_DEVICE uint32_t InputMask(int first) const {
    const auto steps_to = [&](int end) {
      return min(input_step.Divide(max(end - first, 0) + input_step.value() - 1).quotient, 31);
    };
    return (1u << steps_to(along.input)) - (1u << steps_to(0));
  }

  // Those of them that a whole strip reads through a comb.
  NUMR_DEVICE uint32_t InputMask(int first, Comb comb) const {
    return InputMask(first) & ((1u << (kStrip + comb.taps - 1)) - 1);
  }

  struct Place {
    int across, along, rest;  // of the strip's first output
  };
  template <typename T>
  NUMR_DEVICE Place PlaceOf(int i) const {
    if constexpr (T::kPacked) {
      const auto [line, strip] = strips.Divide(i);
      const auto [rest, row] = lines.Divide(line);
      return {row, strip * kStrip, rest};
    }
    const auto [strip, column] = lines.Divide(i);
    const auto [rest, own] = strips.Divide(strip);
    const auto [block, phase] = output_step.Divide(own);
    return {column, block * kStrip * output_step.value() + phase, rest};
  }

  // Threads' tiles are numbered through the groups and their filters.
  struct Channels {
    int group, filter;
  };
  template <typename T>
  NUMR_DEVICE Channels ChannelsOf(int tile) const {
    const auto [group, filter] = tiles_per_group.Divide(tile);
    return {group * T::kGroups, filter * T::kFilters};
  }

  SweptAxis along, across;
  Divisor<int32_t> output_step, tap_step, input_step;
  Divisor<int32_t> lines, strips;  // in an image: outputs across, and strips along
  int32_t combs, absent_taps;

  int32_t in_channels, filters, tiles;  // the first two in a group
  Divisor<int32_t> tiles_per_group;
  // Neighbouring threads take a slice of the tiles: only one, unless channels are adjacent in
  // memory.
  Divisor<int32_t> slice, slices;

  Strides x, w, y;
  int64_t first_weight;  // reversed taps have negative strides
};

// Calls visit.operator()<kTaps>(), where kTaps is the comb's length or, if packed, the most.
template <typename T, int kLeast = T::kPacked ? T::kMostTaps : 1, int kMost = T::kMostTaps,
          typename Visitor>
NUMR_DEVICE void VisitTaps(int taps, Visitor visit) {
  if constexpr (kLeast == kMost) {
    visit.template operator()<kMost>();
  } else {
    constexpr int kMiddle = (kLeast + kMost) / 2;
    taps <= kMiddle ? VisitTaps<T, kLeast, kMiddle>(taps, visit)
                    : VisitTaps<T, kMiddle + 1, kMost>(taps, visit);
  }
}

// Loads those of the evenly spaced stacks that `mask` has a bit for. The others stay as they are.
template <typename T, int kCount>
NUMR_DEVICE void LoadSpaced(typename T::Held (&stacks)[kCount], const typename T::Stored* first,
                            int step, uint32_t mask) {
#pragma unroll
  for (int n = 0; n < kCount; ++n, first += step) {
    if (mask >> n & 1) stacks[n] = *reinterpret_cast<const T::Stack*>(first);
  }
}

// The same for the elements of an image.
template <typename T, int kCount>
NUMR_DEVICE void LoadStrip(typename T::Held (&stacks)[kCount], const typename T::Stored* first,
                           int step, uint32_t mask) {
  if constexpr (T::kPacked) {
#pragma unroll
    for (int n = 0; n < kCount; n += kRowPack) {
      using Whole = Pack<typename T::Stack, kRowPack>;
      const Whole pack = mask >> n & 1 ? *reinterpret_cast<const Whole*>(first + n) : Whole{};
      for (int j = 0; j < kRowPack && n + j < kCount; ++j) stacks[n + j] = pack.at[j];
    }
  } else {
    LoadSpaced<T>(stacks, first, step, mask);
  }
}

// These decline what does not fit the kernels' 32-bit arithmetic.
void CheckLimits(const ConvProblem& problem);
int CheckedThreads(int64_t threads);

inline bool IsPlain(const SpatialAxis& a) {
  return a.stride == 1 && a.dilation == 1 && a.input_dilation == 1;
}
bool ChannelsAreAdjacent(const ConvProblem& problem);
bool CanPairGroups(const ConvProblem& problem);
bool CanPackRows(const ConvProblem& problem);

// Calls visit(format, Tile), with the best tile that the problem allows.
template <typename Visitor>
void VisitTile(const ConvProblem& p, Visitor visit) {
  VisitFormat(p.x.dtype, [&]<typename Format>(Format format) {
    constexpr int kBytes = sizeof(typename Format::Stored);
    const bool several = p.geometry.out_channels > 2;
    if constexpr (kBytes == 2 || kBytes == 4) {
      if (CanPairGroups(p)) return visit(format, Tile<Format, 2, 1>());
      if (CanPackRows(p))
        return several ? visit(format, Tile<Format, 1, 4, true>())
                       : visit(format, Tile<Format, 1, 1, true>());
    }
    if constexpr (kBytes > 1) {
      if (several) return visit(format, Tile<Format, 1, 4>());
    }
    visit(format, Tile<Format, 1, 1>());
  });
}

}  // namespace numr
