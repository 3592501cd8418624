// 3x3 convolution in Winograd's domain (winograd_transforms.h), where it is 36 independent matrix
// products. A box of tiles is transformed, multiplied and transformed back while in the cache.
// The weight gradient sums products of transformed inputs and transformed output gradients over all
// tiles, and transforms that sum back once.
#include <atomic>

#include "cpu/conv/gradient_sum.h"
#include "cpu/conv/output_box.h"
#include "cpu/conv/passes.h"
#include "cpu/conv/winograd_transforms.h"

namespace numr {
namespace {

// A box reads all the transformed weights from a far cache, and needs this many tiles to hide that.
constexpr int64_t kLeastTiles = 20;
constexpr int64_t kBoxBytes = 768 << 10;  // of transformed input, if that many tiles allow
constexpr int64_t kChannelBlock = 64;     // output channels whose products are held at a time
// Of channels each way. Large, since every block transforms both its operands anew.
constexpr int64_t kGradientBlockBytes = 512;
constexpr int64_t kGradientTiles = 32;  // at least, to pay for updating the sums

// The same convolution with a tile as its unit of output.
ConvGeometry InTiles(ConvGeometry g) {
  for (SpatialAxis* axis : {&g.rows, &g.columns}) {
    *axis = {axis->input,  CeilDiv(axis->output, kWinogradTile), kWinogradSpan, kWinogradTile, 1, 1,
             axis->padding};
  }
  return g;
}

// 36 matrices, one per point, with rows of whole vectors.
template <typename T>
class Domain {
 public:
  Domain(int64_t rows, int64_t columns) : Domain(rows, columns, nullptr) {
    data_ = storage_.Reserve(size());
  }
  Domain(int64_t rows, int64_t columns, T* data)
      : row_(ScratchStrides<T>({1, 1, RoundUp(columns, kLanes<T>), 1, 1}, false)[kColumn]),
        point_(ScratchStrides<T>({1, 1, 1, 1, rows * row_}, true)[kChannel]),
        data_(data) {}

  int64_t size() const { return kWinogradPoints * point_; }
  int64_t row() const { return row_; }
  T* Point(int point) const { return data_ + point * point_; }

  auto Loader(int64_t row, int64_t column) const {
    return [at = data_ + row * row_ + column, point = point_](int i, int j) {
      return Load(at + (i * kWinogradSpan + j) * point);
    };
  }
  auto Storer(int64_t row, int64_t column) const {
    return [at = data_ + row * row_ + column, point = point_](int i, int j, Vec<T> v) {
      Store(at + (i * kWinogradSpan + j) * point, v);
    };
  }

 private:
  int64_t row_, point_;
  T* data_;
  Scratch<T> storage_;
};

// The tiles of a Window's box, transformed: a row per tile and a column per channel.
template <typename T, typename Transform>
class TransformedTiles {
 public:
  TransformedTiles(const ConvGeometry& tiled, const View& view, const Extents& largest)
      : window_(tiled, view, largest, false, Aliasing::kNever),
        domain_(Pixels(largest), largest[kChannel]) {}

  const Domain<T>& domain() const { return domain_; }

  void Load(const Box& box) {
    const T* const elements = window_.Load(box);
    const int64_t row_step = window_.Tap(1, 0), column_step = window_.Tap(0, 1);
    ListPixels(box.size, window_.steps(), 1, tiles_);
    for (size_t tile = 0; tile < tiles_.size(); ++tile) {
      for (int64_t channel = 0; channel < box.size[kChannel]; channel += kLanes<T>) {
        const T* const at = elements + tiles_[tile] + channel;
        TransformTile<Transform>(
            [=](int i, int j) { return numr::Load(at + i * row_step + j * column_step); },
            domain_.Storer(tile, channel));
      }
    }
  }

 private:
  Window<T> window_;
  Domain<T> domain_;
  Offsets tiles_;
};

template <typename V>
void NoteNonFinite(V values, std::atomic<bool>& finite) {
  if (!AllFinite(reinterpret_cast<const LaneOf<V>*>(&values), kLanesOf<V>)) finite = false;
}

// Row (group, vector of output channels) holds a vector for each input channel.
template <typename T>
void TransformWeights(const ConvProblem& problem, const Domain<T>& domain, Workers workers) {
  const ConvGeometry& g = problem.geometry;
  const int64_t vectors = CeilDiv(g.out_channels, kLanes<T>);
  ParallelRanges(workers, g.groups * vectors, 1, [&](int64_t begin, int64_t end) {
    constexpr int64_t kChunk = 32, kTap = kLanes<T>;
    alignas(kCacheLineBytes) T taps[kChunk * 9 * kTap];
    for (int64_t row = begin; row < end; ++row) {
      for (int64_t first = 0; first < g.in_channels; first += kChunk) {
        const int64_t count = std::min(kChunk, g.in_channels - first);
        const bool channels_inner = problem.w.strides[kChannel] < problem.w.strides[kColumn];
        const int64_t channel = channels_inner ? kTap : 9 * kTap,
                      tap = channels_inner ? kChunk * kTap : kTap;
        Copy(problem.w.At({VectorStart<T>(row % vectors, g.out_channels), row / vectors, first}),
             View::Of(taps, {1, 0, channel, 3 * tap, tap}), {kLanes<T>, 1, count, 3, 3});
        const int64_t row_step = g.rows.reversed ? -3 * tap : 3 * tap,
                      column_step = g.columns.reversed ? -tap : tap;
        for (int64_t i = 0; i < count; ++i) {
          const T* const centre = taps + i * channel + 4 * tap;
          TransformTile<typename WinogradTransforms<T>::Weight>(
              [=](int r, int c) {
                return Load(centre + (r - 1) * row_step + (c - 1) * column_step);
              },
              domain.Storer(row, (first + i) * kLanes<T>));
        }
      }
    }
  });
}

template <typename T>
class ForwardKernel {
 public:
  ForwardKernel(const ConvProblem& problem, const Domain<T>& weights, const Extents& largest,
                std::atomic<bool>* finite)
      : problem_(problem),
        weights_(weights),
        finite_(*finite),
        inputs_(
            InTiles(problem.geometry), problem.x,
            {largest[kImage], 1, problem.geometry.in_channels, largest[kRow], largest[kColumn]}),
        products_(Pixels(largest), kChannelBlock),
        output_(problem.y,
                {largest[kImage], 1, kChannelBlock, kWinogradTile * largest[kRow],
                 kWinogradTile * largest[kColumn]},
                kChannel, true),
        a_rows_(Progression(Pixels(largest), inputs_.domain().row())),
        c_rows_(Progression(Pixels(largest), products_.row())),
        b_vectors_(Progression(kChannelBlock / kLanes<T>, weights.row())),
        c_vectors_(Progression(kChannelBlock / kLanes<T>, kLanes<T>)) {
    for (int64_t channel = 0; channel < problem.geometry.in_channels; ++channel)
      steps_.push_back({channel, channel * kLanes<T>});
  }

  void Run(const Box& box) {
    const ConvGeometry& g = problem_.geometry;
    inputs_.Load(InputsOf(g, box));
    const int64_t end = box.begin[kChannel] + box.size[kChannel];
    for (int64_t first = box.begin[kChannel]; first < end; first += kChannelBlock) {
      const int64_t stop = std::min(first + kChannelBlock, end),
                    vectors = CeilDiv(stop - first, kLanes<T>);
      const int64_t weight_row =
          box.begin[kGroup] * CeilDiv(g.out_channels, kLanes<T>) + first / kLanes<T>;
      for (int point = 0; point < kWinogradPoints; ++point) {
        Products<T>{inputs_.domain().Point(point),
                    weights_.Point(point) + weight_row * weights_.row(),
                    products_.Point(point),
                    steps_,
                    Pixels(box.size),
                    vectors,
                    a_rows_.data(),
                    c_rows_.data(),
                    b_vectors_.data(),
                    c_vectors_.data()}
            .Run();
      }
      Box pixels = box;
      pixels.begin[kChannel] = VectorStart<T>(first / kLanes<T>, g.out_channels);
      pixels.size[kChannel] = stop - pixels.begin[kChannel];
      for (int axis : {kRow, kColumn}) {
        pixels.begin[axis] *= kWinogradTile;
        pixels.size[axis] =
            std::min(box.size[axis] * kWinogradTile, g.output()[axis] - pixels.begin[axis]);
      }
      WriteOutputs(pixels);
    }
  }

 private:
  void WriteOutputs(const Box& box) {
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

  const ConvProblem& problem_;
  const Domain<T>& weights_;
  std::atomic<bool>& finite_;
  TransformedTiles<T, typename WinogradTransforms<T>::Input> inputs_;
  Domain<T> products_;
  OutputBox<T> output_;
  const Offsets a_rows_, c_rows_, b_vectors_, c_vectors_;
  std::vector<Step> steps_;
};

template <typename T>
class GradientKernel {
 public:
  GradientKernel(const ConvProblem& problem, const Extents& block, const Extents& box,
                 std::atomic<bool>* finite)
      : block_(block),
        finite_(*finite),
        x_(InTiles(problem.geometry), problem.x, ChannelsOf({{}, block}, kChannel, {{}, box}).size),
        dy_(ReadingOutput(problem.geometry, kWinogradTile), problem.y,
            ChannelsOf({{}, block}, kFilter, {{}, box}).size),
        a_rows_(Progression(block[kChannel], 1)),
        c_rows_(Progression(block[kChannel], Sums(nullptr).row())),
        vectors_(Progression(CeilDiv(block[kFilter], kLanes<T>), kLanes<T>)) {
    for (int64_t tile = 0; tile < Pixels(box); ++tile)
      steps_.push_back({tile * x_.domain().row(), tile * dy_.domain().row()});
  }

  int64_t size() const { return Sums(nullptr).size(); }

  void Add(const Box& block, const Box& box, T* data) {
    x_.Load(ChannelsOf(block, kChannel, box));
    dy_.Load(ChannelsOf(block, kFilter, box));
    const Domain<T> sums = Sums(data);
    for (int point = 0; point < kWinogradPoints; ++point) {
      Products<T>{x_.domain().Point(point), dy_.domain().Point(point),
                  sums.Point(point),        std::span(steps_).first(Pixels(box.size)),
                  block.size[kChannel],     CeilDiv(block.size[kFilter], kLanes<T>),
                  a_rows_.data(),           c_rows_.data(),
                  vectors_.data(),          vectors_.data(),
                  Factor::kScalar,          Products<T>::kAccumulate}
          .Run();
    }
  }

  // Tap (i, j) replaces point (i, j).
  View Finish(const Box& block, T* data) const {
    const Domain<T> sums = Sums(data);
    Vec<T> all{};
    for (int64_t channel = 0; channel < block.size[kChannel]; ++channel) {
      for (int64_t filter = 0; filter < block.size[kFilter]; filter += kLanes<T>) {
        const auto present = Iota<T>() < T(block.size[kFilter] - filter);
        const auto store = sums.Storer(channel, filter);
        TransformTile<typename WinogradTransforms<T>::WeightTransposed>(
            sums.Loader(channel, filter), [&](int i, int j, Vec<T> value) NUMR_INLINE_LAMBDA {
              all += present ? value * 0 : Vec<T>{};
              store(i, j, value);
            });
      }
    }
    NoteNonFinite(all, finite_);
    const int64_t point = sums.Point(1) - data;
    return View::Of(data, {1, 0, sums.row(), kWinogradSpan * point, point});
  }

 private:
  Domain<T> Sums(T* data) const { return {block_[kChannel], block_[kFilter], data}; }

  const Extents block_;
  std::atomic<bool>& finite_;
  TransformedTiles<T, typename WinogradTransforms<T>::Input> x_;
  TransformedTiles<T, typename WinogradTransforms<T>::OutputTransposed> dy_;
  const Offsets a_rows_, c_rows_, vectors_;
  std::vector<Step> steps_;
};

}  // namespace

template <typename T>
bool WinogradForward(const ConvProblem& problem, Workers workers) {
  const ConvGeometry tiled = InTiles(problem.geometry);
  const Domain<T> weights(tiled.groups * CeilDiv(tiled.out_channels, kLanes<T>),
                          tiled.in_channels * kLanes<T>);
  TransformWeights(problem, weights, workers);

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
  std::atomic<bool> finite = true;
  ForEachBox<ForwardKernel<T>>(boxes, workers, problem, weights, boxes.largest(), &finite);
  return finite;
}

template <typename T>
bool WinogradWeightGradient(const ConvProblem& problem, Workers workers) {
  const ConvGeometry tiled = InTiles(problem.geometry);
  Boxes blocks(problem.geometry.weights());
  blocks.SetUnit(kFilter, kLanes<T>), blocks.SetUnit(kChannel, kLanes<T>);
  while (blocks.Split(kGroup)) continue;
  for (int axis : {kFilter, kChannel}) {
    while (blocks.largest()[axis] * int64_t{sizeof(T)} > kGradientBlockBytes && blocks.Split(axis))
      continue;
  }
  Boxes boxes({tiled.images, 1, 1, tiled.rows.output, tiled.columns.output});
  while (boxes.SplitPixels(tiled, kGradientTiles, 2)) continue;
  while (blocks.count() * boxes.count() < workers.count() && blocks.Split(kChannel, 2 * kLanes<T>))
    continue;
  std::atomic<bool> finite = true;
  SumWeightGradient<T, GradientKernel<T>>(problem, blocks, boxes, workers, &finite);
  return finite;
}

template bool WinogradForward<float>(const ConvProblem&, Workers);
template bool WinogradForward<double>(const ConvProblem&, Workers);
template bool WinogradWeightGradient<float>(const ConvProblem&, Workers);
template bool WinogradWeightGradient<double>(const ConvProblem&, Workers);

}  // namespace numr
