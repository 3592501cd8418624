// Convolution as a matrix product on the tensor cores (tensor_cores.cuh), for the layers that cuDNN
// must first pad or transpose.
//
// One factor is the matrix of patches, which has a row for each pixel of the output and a column
// for each term of its sum. It is never stored: an element's address is its pixel's offset plus its
// term's, and lanes gather theirs straight from the image. So any layout and any number of channels
// take one pass through memory.
#pragma once

#include "cuda/conv/passes.cuh"
#include "cuda/conv/tensor_cores.cuh"

namespace numr {

inline constexpr int kPatchWarps = 4, kPatchThreads = kPatchWarps * kWarp;
// Of both axes together. Each has a bit in a mask, whose last is kNoTerm.
inline constexpr int kMostPatchTaps = 31;
inline constexpr uint32_t kNoTerm = 1u << kMostPatchTaps, kNoPixel = ~0u;

// Offsets wrap around, since those that fall into the padding are never used.
struct Pixel {
  uint32_t x, y;
  uint32_t absent;  // the taps that read nothing
};
struct Term {
  uint32_t x;
  uint32_t taps;  // its two
};

struct Patches {
  struct Strides {
    uint32_t image, group, channel, row, column;
  };

  explicit Patches(const ConvProblem& p)
      : rows(Swept(p.geometry.rows)),
        columns(Swept(p.geometry.columns)),
        height(rows.output),
        width(columns.output),
        window_height(rows.taps),
        window_width(columns.taps),
        channels(p.geometry.in_channels),
        pixels(p.geometry.images * rows.output * columns.output),
        terms(p.geometry.in_channels * p.geometry.taps()),
        filters(p.geometry.out_channels),
        reversed(p.geometry.rows.reversed),
        x(StridesOf(p.x)),
        w(StridesOf(p.w)),
        y(StridesOf(p.y)) {}

  static Strides StridesOf(const View& view) {
    const auto of = [&](ConvAxis axis) { return uint32_t(view.strides[axis]); };
    return {of(kImage), of(kGroup), of(kChannel), of(kRow), of(kColumn)};
  }

  NUMR_DEVICE Pixel PixelAt(int index, int group, int filter) const {
    if (index >= pixels) return {0, 0, kNoPixel};
    const auto [line, column] = width.Divide(index);
    const auto [image, row] = height.Divide(line);
    Pixel pixel{
        image * x.image + group * x.group,
        image * y.image + group * y.group + filter * y.channel + row * y.row + column * y.column,
        kNoTerm};
    const auto locate = [&](const SweptAxis& axis, int output, uint32_t stride, uint32_t bit) {
      int input;
#pragma unroll 1
      for (int tap = axis.taps; tap-- > 0;) {
        if (!axis.Locate(output, tap, input) || uint32_t(input) >= uint32_t(axis.input))
          pixel.absent |= bit << tap;
      }
      pixel.x += input * stride;
    };
    locate(rows, row, x.row, 1), locate(columns, column, x.column, 1u << rows.taps);
    return pixel;
  }

  // Terms are in the order of the image's memory. `weight` is relative to a filter's first.
  NUMR_DEVICE Term TermAt(int index, uint32_t& weight) const {
    if (index >= terms) return {0, kNoTerm};
    const bool adjacent = x.channel == 1;
    const auto [tap, inner_channel] = channels.Divide(index);
    const auto [line, column] = window_width.Divide(adjacent ? tap : index);
    const auto [outer_channel, row] = window_height.Divide(line);
    const int channel = adjacent ? inner_channel : outer_channel;
    weight = channel * w.channel + (reversed ? rows.taps - 1 - row : row) * w.row +
             (reversed ? columns.taps - 1 - column : column) * w.column;
    // In a spread input, pixels round their places down and terms up. Where the two meet on an
    // element, that adds up.
    const auto steps = [](const SweptAxis& axis, int tap) {
      return axis.spread.Divide(tap * axis.dilation + axis.spread.value() - 1).quotient;
    };
    return {channel * x.channel + steps(rows, row) * x.row + steps(columns, column) * x.column,
            1u << row | 1u << (rows.taps + column)};
  }

  SweptAxis rows, columns;
  Divisor<int32_t> height, width, window_height, window_width, channels;
  int pixels, terms, filters;  // the last two in a group
  bool reversed;
  Strides x, w, y;  // w.image leads to the next filter
};

// A warp takes 32 pixels or terms, and kBlocks * 8 filters of a group.
template <typename FormatType, int kBlockCount>
struct FilterTile {
  using Format = FormatType;
  using Stored = Format::Stored;
  using Real = Format::Real;
  using Product = WarpProduct<Real, kBlockCount>;
  using Weights = Pack<Real, 4>;  // a lane's for two blocks and one step
  static constexpr int kBlocks = kBlockCount;
  static constexpr int kLeastResident = kBlocks * sizeof(Real) <= 8    ? 6
                                        : kBlocks * sizeof(Real) <= 16 ? 5
                                                                       : 4;

  NUMR_DEVICE static Stored Gather(const Stored* x, Pixel pixel, Term term) {
    return pixel.absent & term.taps ? 0 : x[pixel.x + term.x];
  }
  NUMR_DEVICE static Real Factor(Stored stored) {
    const Real value = Format().Decode(stored);
    return sizeof(Stored) < sizeof(Real) ? value : AsFactor(value);
  }
};

template <typename T>
struct Operands {
  T::Stored *x, *w, *y;
  Divisor<int32_t> tiles;  // in a group
  Divisor<int32_t> groups;
};

// A group's filters, in the fewest tiles that the registers hold, and those as narrow as possible.
struct FilterTiling {
  static constexpr int MostPairs(int stored_bytes) { return stored_bytes == 8 ? 2 : 4; }

  explicit FilterTiling(const ConvProblem& p)
      : tiles(CeilDiv(p.geometry.out_channels, 16 * MostPairs(p.x.dtype.bytes))),
        pairs(CeilDiv(p.geometry.out_channels, 16 * tiles)) {}

  int64_t tiles, pairs;  // of blocks, in a tile
};

// Calls visit(Operands<FilterTile>).
template <typename Visitor>
void VisitFilterTile(const ConvProblem& p, Visitor visit) {
  const FilterTiling tiling(p);
  const auto offer = [&]<typename T>(T) {
    using Stored = T::Stored;
    if (T::kBlocks != 2 * tiling.pairs) return;
    visit(Operands<T>{p.x.as<Stored>(), p.w.as<Stored>(), p.y.as<Stored>(), tiling.tiles,
                      p.geometry.groups});
  };
  VisitFormat(p.x.dtype, [&]<typename Format>(Format) {
    if constexpr (constexpr int kBytes = sizeof(typename Format::Stored); kBytes > 1) {
      [&]<int... kPairs>(std::integer_sequence<int, kPairs...>) {
        (offer(FilterTile<Format, 2 * (kPairs + 1)>()), ...);
      }(std::make_integer_sequence<int, FilterTiling::MostPairs(kBytes)>());
    }
  });
}

}  // namespace numr
