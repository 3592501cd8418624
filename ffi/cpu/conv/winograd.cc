// The forward pass in Winograd's domain. Of the inputs and the weights, whichever is smaller is
// transformed as a whole. The other is transformed a piece at a time, and used while in the cache.
#include "cpu/conv/output_box.h"
#include "cpu/conv/passes.h"
#include "cpu/conv/winograd_domain.h"

namespace numr {
namespace {

// A box reads all the transformed weights from a far cache, and needs this many tiles to hide that.
constexpr int64_t kLeastTiles = 20;
constexpr int64_t kBoxBytes =
    (768 << 10) / 36;                  // of input for each point, if that many tiles allow
constexpr int64_t kChannelBlock = 64;  // output channels whose products are held at a time
// A piece of the weights, and its products with up to so many tiles, share the L2 cache.
constexpr int64_t kPieceChannels = 128, kPieceFilterBytes = 128, kMostWholeTiles = 256;

// The weights of a vector of filters lie in short, scattered runs. Called for each channel, this
// covers them in any of their layouts.
template <typename T>
NUMR_INLINE void PrefetchShare(const View& w, int64_t channel, int taps) {
  const int64_t filter = w.strides[kFilter] > w.strides[kChannel] ? channel % kLanes<T> : 0;
  const std::byte* const first = w.At({filter, 0, channel - filter}).data;
  const int64_t step = std::max<int64_t>(w.strides[kColumn], kLanes<T>) * w.dtype.bytes;
  for (int tap = 0; tap < taps; ++tap) __builtin_prefetch(first + tap * step, 0, 2);
}

// Transforms `count` channels, from `first` on, of a vector of filters. They fill a row of `to`.
template <typename T, int kRows, int kColumns>
void TransformWeightsAs(const ConvProblem& problem, int64_t group, int64_t vector, int64_t first,
                        int64_t count, const Domain<T>& to, int64_t row) {
  const ConvGeometry& g = problem.geometry;
  constexpr int64_t kTaps = kRows * kColumns, kChunk = kTaps > 9 ? 16 : 32, kTap = kLanes<T>;
  alignas(kCacheLineBytes) T taps[kChunk * kTaps * kTap];
  const bool channels_inner = problem.w.strides[kChannel] < problem.w.strides[kColumn];
  const int64_t channel = channels_inner ? kTap : kTaps * kTap,
                tap = channels_inner ? kChunk * kTap : kTap;
  const int64_t row_step = (g.rows.reversed ? -tap : tap) * kColumns,
                column_step = g.columns.reversed ? -tap : tap;
  for (int64_t done = 0; done < count; done += kChunk) {
    const int64_t size = std::min(kChunk, count - done);
    Copy(problem.w.At({VectorStart<T>(vector, g.out_channels), group, first + done}),
         View::Of(taps, {1, 0, channel, kColumns * tap, tap}),
         {kLanes<T>, 1, size, kRows, kColumns});
    const View next =
        done + kChunk < count
            ? problem.w.At({VectorStart<T>(vector, g.out_channels), group, first + done + kChunk})
            : problem.w.At({(vector + 1) * kLanes<T>, group, first});
    for (int64_t i = 0; i < size; ++i) {
      PrefetchShare<T>(next, i, kTaps);
      const T* const centre = taps + i * channel + kTaps / 2 * tap;
      TransformTile<winograd::Weight, kRows, kColumns>(
          [=](int r, int c) {
            return Load(centre + (r - kRows / 2) * row_step + (c - kColumns / 2) * column_step);
          },
          to.Storer(row, (done + i) * kLanes<T>));
    }
  }
}

template <typename T>
void TransformWeights(const ConvProblem& problem, int64_t group, int64_t vector, int64_t first,
                      int64_t count, const Domain<T>& to, int64_t row) {
  VisitWindow(problem.geometry, [&]<int kRows, int kColumns>() {
    TransformWeightsAs<T, kRows, kColumns>(problem, group, vector, first, count, to, row);
  });
}

// The products of some tiles with up to kChannelBlock filters, and their way back to the output.
template <typename T>
class TileProducts {
 public:
  TileProducts(const ConvProblem& problem, const Extents& largest, const Domain<T>& inputs,
               const Domain<T>& weights, std::atomic<bool>* finite)
      : problem_(problem),
        g_(problem.geometry),
        inputs_(inputs),
        weights_(weights),
        finite_(*finite),
        products_(PointsOf(g_), TilesIn(g_, largest), std::min(largest[kChannel], kChannelBlock)),
        output_(problem.y,
                {largest[kImage], 1, kChannelBlock, PatchOf(g_.rows) * largest[kRow],
                 PatchOf(g_.columns) * largest[kColumn]},
                kChannel, true),
        a_rows_(Progression(TilesIn(g_, largest), inputs.row())),
        c_rows_(Progression(TilesIn(g_, largest), products_.row())),
        b_vectors_(Progression(kChannelBlock / kLanes<T>, weights.row())),
        c_vectors_(Progression(kChannelBlock / kLanes<T>, kLanes<T>)) {
    for (int64_t channel = 0; channel < g_.in_channels; ++channel)
      steps_.push_back({channel, channel * kLanes<T>});
  }

  // Adds the terms of `count` input channels from `first` on, whose weights start at `weight_row`.
  void Multiply(const Box& box, int64_t first, int64_t count, int64_t weight_row) const {
    for (int point = 0; point < products_.points(); ++point) {
      Products<T>{inputs_.Point(point) + first,
                  weights_.Point(point) + weight_row * weights_.row(),
                  products_.Point(point),
                  std::span(steps_).first(count),
                  TilesIn(g_, box.size),
                  CeilDiv(box.size[kChannel], kLanes<T>),
                  a_rows_.data(),
                  c_rows_.data(),
                  b_vectors_.data(),
                  c_vectors_.data(),
                  Factor::kScalar,
                  first ? Products<T>::kAccumulate : Products<T>::kZero}
          .Run();
    }
  }

  void Write(Box box) {
    const Extents whole = g_.output(), patches = box.size;
    const int64_t stop = box.begin[kChannel] + box.size[kChannel];
    box.begin[kChannel] = VectorStart<T>(box.begin[kChannel] / kLanes<T>, whole[kChannel]);
    box.size[kChannel] = stop - box.begin[kChannel];
    for (int axis : {kRow, kColumn}) {
      const int64_t patch = PatchOf(g_.along(axis));
      box.begin[axis] *= patch;
      box.size[axis] = std::min(box.size[axis] * patch, whole[axis] - box.begin[axis]);
    }
    const View y = View::Of(output_.Start(box), output_.strides());
    const int64_t down = SpacingOf(g_.rows), along = SpacingOf(g_.columns);
    const int64_t row_step = y.strides[kRow] * down, column_step = y.strides[kColumn] * along,
                  channels = box.size[kChannel];
    const T* const bias = reinterpret_cast<const T*>(problem_.bias);
    const int64_t first_filter = box.begin[kGroup] * g_.out_channels + box.begin[kChannel];
    Vec<T> all{};
    VisitWindow(g_, [&]<int kRows, int kColumns>() {
      ForEachTile(g_, patches, [&](int64_t tile, const Extents& at) NUMR_INLINE_LAMBDA {
        const int64_t rows = box.size[kRow] - at[kRow], columns = box.size[kColumn] - at[kColumn];
        T* const corner = y.as<T>() + y.Offset(at);
        for (int64_t v = 0; v * kLanes<T> < channels; ++v) {
          const int64_t channel = VectorStart<T>(v, channels);
          const Vec<T> offset = bias ? Load(bias + first_filter + channel) : Vec<T>{};
          Vec<T> sum{};
          TransformTile<winograd::Output, kRows, kColumns>(
              products_.Loader(tile, v * kLanes<T>),
              [&](int i, int j, Vec<T> value) NUMR_INLINE_LAMBDA {
                sum += value;
                if (i * down < rows && j * along < columns)
                  Store(corner + i * row_step + j * column_step + channel, value + offset);
              });
          all += sum * 0;
        }
      });
    });
    NoteNonFinite(all, finite_);
    output_.Finish(box);
  }

 private:
  const ConvProblem& problem_;
  const ConvGeometry& g_;
  const Domain<T>&inputs_, &weights_;
  std::atomic<bool>& finite_;
  Domain<T> products_;
  OutputBox<T> output_;
  const Offsets a_rows_, c_rows_, b_vectors_, c_vectors_;
  std::vector<Step> steps_;
};

template <typename Visit>
void ForEachChannelBlock(Box box, Visit visit) {
  const int64_t end = box.begin[kChannel] + box.size[kChannel];
  for (; box.begin[kChannel] < end; box.begin[kChannel] += kChannelBlock) {
    box.size[kChannel] = std::min(kChannelBlock, end - box.begin[kChannel]);
    visit(box);
  }
}

template <typename T>
using InputReader = TileReader<T, winograd::Input>;

// Takes the whole weights, with a row per group and vector of filters, and boxes of tiles.
template <typename T>
class InputsByPieces {
 public:
  InputsByPieces(const ConvProblem& problem, const Domain<T>& weights, const Extents& largest,
                 std::atomic<bool>* finite)
      : g_(problem.geometry),
        reader_(g_, InPatches(g_), problem.x, InputsOf(g_, {{}, largest}).size),
        inputs_(PointsOf(g_), TilesIn(g_, largest), g_.in_channels),
        products_(problem, largest, inputs_, weights, finite) {}

  void Run(const Box& box) {
    reader_.Read(InputsOf(g_, box), inputs_);
    const int64_t group_row = box.begin[kGroup] * CeilDiv(g_.out_channels, kLanes<T>);
    ForEachChannelBlock(box, [&](const Box& block) {
      products_.Multiply(block, 0, g_.in_channels, group_row + block.begin[kChannel] / kLanes<T>);
      products_.Write(block);
    });
  }

 private:
  const ConvGeometry& g_;
  InputReader<T> reader_;
  const Domain<T> inputs_;
  TileProducts<T> products_;
};

// Takes the whole input, and boxes of filters with all the tiles.
template <typename T>
class WeightsByPieces {
 public:
  WeightsByPieces(const ConvProblem& problem, const Domain<T>& inputs, const Extents& largest,
                  std::atomic<bool>* finite)
      : problem_(problem),
        weights_(inputs.points(), CeilDiv(std::min(largest[kChannel], kChannelBlock), kLanes<T>),
                 kPieceChannels * kLanes<T>),
        products_(problem, largest, inputs, weights_, finite) {}

  void Run(const Box& box) {
    const int64_t channels = problem_.geometry.in_channels;
    const Chunks pieces{channels, CeilDiv(channels, kPieceChannels)};
    ForEachChannelBlock(box, [&](const Box& block) {
      for (int64_t i = 0; i < pieces.count; ++i) {
        for (int64_t v = 0; v * kLanes<T> < block.size[kChannel]; ++v) {
          TransformWeights(problem_, 0, block.begin[kChannel] / kLanes<T> + v, pieces.Begin(i),
                           pieces.Size(i), weights_, v);
        }
        products_.Multiply(block, pieces.Begin(i), pieces.Size(i), 0);
      }
      products_.Write(block);
    });
  }

 private:
  const ConvProblem& problem_;
  const Domain<T> weights_;
  TileProducts<T> products_;
};

template <typename T>
void WithWholeWeights(const ConvProblem& problem, Workers workers, std::atomic<bool>* finite) {
  const ConvGeometry &g = problem.geometry, tiled = InPatches(g);
  const int64_t vectors = CeilDiv(tiled.out_channels, kLanes<T>);
  const Domain<T> weights(PointsOf(g), tiled.groups * vectors, tiled.in_channels * kLanes<T>);
  ParallelRanges(workers, tiled.groups * vectors, 1, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row)
      TransformWeights(problem, row / vectors, row % vectors, 0, tiled.in_channels, weights, row);
  });

  Boxes boxes(tiled.output());
  boxes.SetUnit(kChannel, kLanes<T>);
  while (boxes.Split(kGroup)) continue;
  for (bool split = true; split;) {
    const int64_t bytes = TilesIn(g, boxes.largest()) * g.in_channels * sizeof(T);
    const bool too_few = boxes.count() < workers.Tasks(4 * workers.count());
    if (bytes <= kBoxBytes && !too_few) break;
    split = boxes.SplitPixels(tiled, CeilDiv(kLeastTiles, TilesPerPatch(g)), 2) ||
            (boxes.count() < 4 * workers.count() && boxes.count() % workers.count() &&
             boxes.Split(kChannel, 4 * kLanes<T>));
  }
  ForEachBox<InputsByPieces<T>>(boxes, workers, problem, weights, boxes.largest(), finite);
}

template <typename T>
void WithWholeInput(const ConvProblem& problem, Workers workers, std::atomic<bool>* finite) {
  const ConvGeometry &g = problem.geometry, tiled = InPatches(g);
  const Domain<T> inputs(PointsOf(g), TilesIn(g, tiled.output()), tiled.in_channels);
  Boxes parts(InputsOf(tiled, {{}, tiled.output()}).size);
  parts.SetUnit(kChannel, kLanes<T>);
  while (parts.Split(kImage) || parts.Split(kChannel, kChannelBlock)) continue;
  ParallelRanges(workers, parts.count(), 1, [&](int64_t begin, int64_t end) {
    InputReader<T> reader(g, tiled, problem.x, parts.largest());
    for (int64_t i = begin; i < end; ++i) {
      const Box part = parts[i];
      reader.Read(part, inputs, part.begin[kImage] * TilesIn(g, part.size), part.begin[kChannel]);
    }
  });

  Boxes boxes(tiled.output());
  boxes.SetUnit(kChannel, kPieceFilterBytes / sizeof(T));
  while (boxes.Split(kChannel)) continue;
  ForEachBox<WeightsByPieces<T>>(boxes, workers, problem, inputs, boxes.largest(), finite);
}

}  // namespace

template <typename T>
bool WinogradForward(const ConvProblem& problem, Workers workers) {
  const ConvGeometry& g = problem.geometry;
  const int64_t tiles = TilesIn(g, InPatches(g).output());
  const bool few_tiles = g.groups == 1 && tiles <= std::min(kMostWholeTiles, g.out_channels);
  std::atomic<bool> finite = true;
  (few_tiles ? WithWholeInput<T> : WithWholeWeights<T>)(problem, workers, &finite);
  return finite;
}

template bool WinogradForward<float>(const ConvProblem&, Workers);
template bool WinogradForward<double>(const ConvProblem&, Workers);

}  // namespace numr
