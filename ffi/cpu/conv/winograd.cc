// The forward pass in Winograd's domain. Of the inputs and the weights, whichever is smaller is
// transformed as a whole. The other is transformed a piece at a time, and used while in the cache.
#include "cpu/conv/output_box.h"
#include "cpu/conv/passes.h"
#include "cpu/conv/winograd_domain.h"

namespace numr {
namespace {

// A box reads all the transformed weights from a far cache, and needs this many tiles to hide that.
constexpr int64_t kLeastTiles = 20;
constexpr int64_t kBoxBytes = 768 << 10;  // of transformed input, if that many tiles allow
constexpr int64_t kChannelBlock = 64;     // output channels whose products are held at a time
// A piece of the weights, and its products with up to so many tiles, share the L2 cache.
constexpr int64_t kPieceChannels = 128, kPieceFilterBytes = 128, kMostWholeTiles = 256;

// The weights of a vector of filters lie in short, scattered runs. Called for each channel, this
// covers them in any of their layouts.
template <typename T>
NUMR_INLINE void PrefetchShare(const View& w, int64_t channel) {
  const int64_t filter = w.strides[kFilter] > w.strides[kChannel] ? channel % kLanes<T> : 0;
  const std::byte* const first = w.At({filter, 0, channel - filter}).data;
  const int64_t step = std::max<int64_t>(w.strides[kColumn], kLanes<T>) * w.dtype.bytes;
  for (int tap = 0; tap < 9; ++tap) __builtin_prefetch(first + tap * step, 0, 2);
}

// Transforms `count` channels, from `first` on, of a vector of filters. They fill a row of `to`.
template <typename T>
void TransformWeights(const ConvProblem& problem, int64_t group, int64_t vector, int64_t first,
                      int64_t count, const Domain<T>& to, int64_t row) {
  const ConvGeometry& g = problem.geometry;
  constexpr int64_t kChunk = 32, kTap = kLanes<T>;
  alignas(kCacheLineBytes) T taps[kChunk * 9 * kTap];
  const bool channels_inner = problem.w.strides[kChannel] < problem.w.strides[kColumn];
  const int64_t channel = channels_inner ? kTap : 9 * kTap,
                tap = channels_inner ? kChunk * kTap : kTap;
  const int64_t row_step = g.rows.reversed ? -3 * tap : 3 * tap,
                column_step = g.columns.reversed ? -tap : tap;
  for (int64_t done = 0; done < count; done += kChunk) {
    const int64_t size = std::min(kChunk, count - done);
    Copy(problem.w.At({VectorStart<T>(vector, g.out_channels), group, first + done}),
         View::Of(taps, {1, 0, channel, 3 * tap, tap}), {kLanes<T>, 1, size, 3, 3});
    const View next =
        done + kChunk < count
            ? problem.w.At({VectorStart<T>(vector, g.out_channels), group, first + done + kChunk})
            : problem.w.At({(vector + 1) * kLanes<T>, group, first});
    for (int64_t i = 0; i < size; ++i) {
      PrefetchShare<T>(next, i);
      const T* const centre = taps + i * channel + 4 * tap;
      TransformTile<typename WinogradTransforms<T>::Weight>(
          [=](int r, int c) { return Load(centre + (r - 1) * row_step + (c - 1) * column_step); },
          to.Storer(row, (done + i) * kLanes<T>));
    }
  }
}

// The products of some tiles with up to kChannelBlock filters, and their way back to the output.
template <typename T>
class TileProducts {
 public:
  TileProducts(const ConvProblem& problem, const Extents& largest, const Domain<T>& inputs,
               const Domain<T>& weights, std::atomic<bool>* finite)
      : problem_(problem),
        inputs_(inputs),
        weights_(weights),
        finite_(*finite),
        products_(Pixels(largest), std::min(largest[kChannel], kChannelBlock)),
        output_(problem.y,
                {largest[kImage], 1, kChannelBlock, kWinogradTile * largest[kRow],
                 kWinogradTile * largest[kColumn]},
                kChannel, true),
        a_rows_(Progression(Pixels(largest), inputs.row())),
        c_rows_(Progression(Pixels(largest), products_.row())),
        b_vectors_(Progression(kChannelBlock / kLanes<T>, weights.row())),
        c_vectors_(Progression(kChannelBlock / kLanes<T>, kLanes<T>)) {
    for (int64_t channel = 0; channel < problem.geometry.in_channels; ++channel)
      steps_.push_back({channel, channel * kLanes<T>});
  }

  // Adds the terms of `count` input channels from `first` on, whose weights start at `weight_row`.
  void Multiply(const Box& box, int64_t first, int64_t count, int64_t weight_row) const {
    for (int point = 0; point < kWinogradPoints; ++point) {
      Products<T>{inputs_.Point(point) + first,
                  weights_.Point(point) + weight_row * weights_.row(),
                  products_.Point(point),
                  std::span(steps_).first(count),
                  Pixels(box.size),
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
    const Extents whole = problem_.geometry.output();
    const int64_t stop = box.begin[kChannel] + box.size[kChannel];
    box.begin[kChannel] = VectorStart<T>(box.begin[kChannel] / kLanes<T>, whole[kChannel]);
    box.size[kChannel] = stop - box.begin[kChannel];
    for (int axis : {kRow, kColumn}) {
      box.begin[axis] *= kWinogradTile;
      box.size[axis] = std::min(box.size[axis] * kWinogradTile, whole[axis] - box.begin[axis]);
    }
    const View y = View::Of(output_.Start(box), output_.strides());
    const int64_t row_step = y.strides[kRow], column_step = y.strides[kColumn],
                  channels = box.size[kChannel];
    const T* const bias = reinterpret_cast<const T*>(problem_.bias);
    const int64_t first_filter =
        box.begin[kGroup] * problem_.geometry.out_channels + box.begin[kChannel];
    Vec<T> all{};
    int64_t tile = 0;
    for (Extents at{}; at[kImage] < box.size[kImage]; ++at[kImage]) {
      for (at[kRow] = 0; at[kRow] < box.size[kRow]; at[kRow] += kWinogradTile) {
        for (at[kColumn] = 0; at[kColumn] < box.size[kColumn];
             at[kColumn] += kWinogradTile, ++tile) {
          const int64_t rows = box.size[kRow] - at[kRow], columns = box.size[kColumn] - at[kColumn];
          T* const corner = y.At(at).as<T>();
          for (int64_t v = 0; v * kLanes<T> < channels; ++v) {
            const int64_t channel = VectorStart<T>(v, channels);
            const Vec<T> offset = bias ? Load(bias + first_filter + channel) : Vec<T>{};
            Vec<T> sum{};
            TransformTile<typename WinogradTransforms<T>::Output>(
                products_.Loader(tile, v * kLanes<T>),
                [&](int i, int j, Vec<T> value) NUMR_INLINE_LAMBDA {
                  sum += value;
                  if (i < rows && j < columns)
                    Store(corner + i * row_step + j * column_step + channel, value + offset);
                });
            all += sum * 0;
          }
        }
      }
    }
    NoteNonFinite(all, finite_);
    output_.Finish(box);
  }

 private:
  const ConvProblem& problem_;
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
using InputReader = TileReader<T, typename WinogradTransforms<T>::Input>;

// Takes the whole weights, with a row per group and vector of filters, and boxes of tiles.
template <typename T>
class InputsByPieces {
 public:
  InputsByPieces(const ConvProblem& problem, const Domain<T>& weights, const Extents& largest,
                 std::atomic<bool>* finite)
      : g_(problem.geometry),
        reader_(InTiles(g_), problem.x, InputsOf(g_, {{}, largest}).size),
        inputs_(Pixels(largest), g_.in_channels),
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
        weights_(CeilDiv(std::min(largest[kChannel], kChannelBlock), kLanes<T>),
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
  const ConvGeometry tiled = InTiles(problem.geometry);
  const int64_t vectors = CeilDiv(tiled.out_channels, kLanes<T>);
  const Domain<T> weights(tiled.groups * vectors, tiled.in_channels * kLanes<T>);
  ParallelRanges(workers, tiled.groups * vectors, 1, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row)
      TransformWeights(problem, row / vectors, row % vectors, 0, tiled.in_channels, weights, row);
  });

  Boxes boxes(tiled.output());
  boxes.SetUnit(kChannel, kLanes<T>);
  while (boxes.Split(kGroup)) continue;
  for (bool split = true; split;) {
    const int64_t bytes = Pixels(boxes.largest()) * tiled.in_channels * kWinogradPoints * sizeof(T);
    const bool too_few = boxes.count() < workers.Tasks(4 * workers.count());
    if (bytes <= kBoxBytes && !too_few) break;
    split = boxes.SplitPixels(tiled, kLeastTiles, 2) ||
            (boxes.count() < 4 * workers.count() && boxes.count() % workers.count() &&
             boxes.Split(kChannel, 4 * kLanes<T>));
  }
  ForEachBox<InputsByPieces<T>>(boxes, workers, problem, weights, boxes.largest(), finite);
}

template <typename T>
void WithWholeInput(const ConvProblem& problem, Workers workers, std::atomic<bool>* finite) {
  const ConvGeometry tiled = InTiles(problem.geometry);
  const Domain<T> inputs(Pixels(tiled.output()), tiled.in_channels);
  Boxes parts(InputsOf(tiled, {{}, tiled.output()}).size);
  parts.SetUnit(kChannel, kLanes<T>);
  while (parts.Split(kImage) || parts.Split(kChannel, kChannelBlock)) continue;
  ParallelRanges(workers, parts.count(), 1, [&](int64_t begin, int64_t end) {
    InputReader<T> reader(tiled, problem.x, parts.largest());
    for (int64_t i = begin; i < end; ++i) {
      const Box part = parts[i];
      reader.Read(part, inputs, part.begin[kImage] * Pixels(part.size), part.begin[kChannel]);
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
  const int64_t tiles = Pixels(InTiles(g).output());
  const bool few_tiles = g.groups == 1 && tiles <= std::min(kMostWholeTiles, g.out_channels);
  std::atomic<bool> finite = true;
  (few_tiles ? WithWholeInput<T> : WithWholeWeights<T>)(problem, workers, &finite);
  return finite;
}

template bool WinogradForward<float>(const ConvProblem&, Workers);
template bool WinogradForward<double>(const ConvProblem&, Workers);

}  // namespace numr
