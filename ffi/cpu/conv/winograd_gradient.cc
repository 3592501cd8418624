// The weight gradient in Winograd's domain. It sums products of transformed inputs and transformed
// output gradients over all tiles, and transforms that sum back once.
//
// The sums also hold products of an input with gradients whose windows miss it, which cancel on the
// way back. A huge input under a masked loss would swamp the result, so that is detected.
#include "cpu/conv/gradient_sum.h"
#include "cpu/conv/passes.h"
#include "cpu/conv/winograd_domain.h"

namespace numr {
namespace {

// Of channels each way. Large, since every block transforms both its operands anew.
constexpr int64_t kGradientBlockBytes = 512;
constexpr int64_t kGradientTiles = 32;  // at least, to pay for updating the sums
// The largest sum over the largest result, by rows of the window. Ordinary data gives about a
// quarter of this, and more would take float32's error past 5e-6.
constexpr int MostCancellation(int64_t rows) { return rows == 1 ? 16 : 64; }

template <typename T>
class GradientKernel {
 public:
  GradientKernel(const ConvProblem& problem, const Extents& block, const Extents& box,
                 std::atomic<bool>* accurate)
      : g_(problem.geometry),
        block_(block),
        strides_(
            SumStrides(problem.w, block, kFilter, RoundUp(block[kFilter], kLanes<T>) + kLanes<T>)),
        accurate_(*accurate),
        x_(g_, InPatches(g_), problem.x, ChannelsOf({{}, block}, kChannel, {{}, box}).size),
        dy_(g_, ReadingOutput(g_, PatchOf(g_.rows), PatchOf(g_.columns)), problem.y,
            ChannelsOf({{}, block}, kFilter, {{}, box}).size),
        x_tiles_(PointsOf(g_), TilesIn(g_, box), block[kChannel]),
        dy_tiles_(PointsOf(g_), TilesIn(g_, box), block[kFilter]),
        a_rows_(Progression(block[kChannel], 1)),
        c_rows_(Progression(block[kChannel], Sums(nullptr).row())),
        vectors_(Progression(CeilDiv(block[kFilter], kLanes<T>), kLanes<T>)) {
    for (int64_t tile = 0; tile < TilesIn(g_, box); ++tile)
      steps_.push_back({tile * x_tiles_.row(), tile * dy_tiles_.row()});
  }

  int64_t size() const { return Sums(nullptr).size(); }

  void Add(const Box& block, const Box& box, T* data) {
    x_.Read(ChannelsOf(block, kChannel, box), x_tiles_);
    dy_.Read(ChannelsOf(block, kFilter, box), dy_tiles_);
    const Domain<T> sums = Sums(data);
    for (int point = 0; point < sums.points(); ++point) {
      Products<T>{x_tiles_.Point(point), dy_tiles_.Point(point),
                  sums.Point(point),     std::span(steps_).first(TilesIn(g_, box.size)),
                  block.size[kChannel],  CeilDiv(block.size[kFilter], kLanes<T>),
                  a_rows_.data(),        c_rows_.data(),
                  vectors_.data(),       vectors_.data(),
                  Factor::kScalar,       Products<T>::kAccumulate}
          .Run();
    }
  }

  View Finish(const Box& block, T* data) {
    const Domain<T> sums = Sums(data);
    // Tap (i, j) replaces point (i, j), unless the weights keep a window's taps together.
    const int64_t point = sums.Point(1) - data;
    const View taps = strides_[kColumn] < strides_[kChannel]
                          ? View::Of(taps_.Reserve(strides_[kGroup]), strides_)
                          : View::Of(data, {1, 0, sums.row(), kWinogradSpan * point, point});
    Vec<T> all{}, largest_sum{}, largest_tap{};
    VisitWindow(g_, [&]<int kRows, int kColumns>() {
      for (int64_t channel = 0; channel < block.size[kChannel]; ++channel) {
        for (int64_t filter = 0; filter < block.size[kFilter]; filter += kLanes<T>) {
          const auto present = Iota<T>() < T(block.size[kFilter] - filter);
          T* const corner = taps.At({filter, 0, channel}).as<T>();
          const auto noted = [&](Vec<T> value, Vec<T>& largest) NUMR_INLINE_LAMBDA {
            value = present ? value : Vec<T>{};
            largest = Max(largest, Max(value, -value));
            return value;
          };
          TransformTile<winograd::WeightTransposed, kRows, kColumns>(
              [&, load = sums.Loader(channel, filter)](int i, int j)
                  NUMR_INLINE_LAMBDA { return noted(load(i, j), largest_sum); },
              [&](int i, int j, Vec<T> value) NUMR_INLINE_LAMBDA {
                all += noted(value, largest_tap) * 0;
                Store(corner + i * taps.strides[kRow] + j * taps.strides[kColumn], value);
              });
        }
      }
    });
    NoteNonFinite(all, accurate_);
    if (ReduceMax(largest_sum) > MostCancellation(g_.rows.taps) * ReduceMax(largest_tap))
      accurate_ = false;
    return taps;
  }

 private:
  Domain<T> Sums(T* data) const { return {PointsOf(g_), block_[kChannel], block_[kFilter], data}; }

  const ConvGeometry& g_;
  const Extents block_, strides_;
  std::atomic<bool>& accurate_;
  TileReader<T, winograd::Input> x_;
  TileReader<T, winograd::OutputTransposed> dy_;
  const Domain<T> x_tiles_, dy_tiles_;
  const Offsets a_rows_, c_rows_, vectors_;
  std::vector<Step> steps_;
  Scratch<T> taps_;
};

}  // namespace

template <typename T>
bool WinogradWeightGradient(const ConvProblem& problem, Workers workers) {
  const ConvGeometry tiled = InPatches(problem.geometry);
  Boxes blocks(problem.geometry.weights());
  blocks.SetUnit(kFilter, kLanes<T>), blocks.SetUnit(kChannel, kLanes<T>);
  while (blocks.Split(kGroup)) continue;
  for (int axis : {kFilter, kChannel}) {
    while (blocks.largest()[axis] * int64_t{sizeof(T)} > kGradientBlockBytes && blocks.Split(axis))
      continue;
  }
  Boxes boxes({tiled.images, 1, 1, tiled.rows.output, tiled.columns.output});
  const int64_t least_patches = CeilDiv(kGradientTiles, TilesPerPatch(problem.geometry));
  while (boxes.SplitPixels(tiled, least_patches, 2)) continue;
  while (blocks.count() * boxes.count() < workers.count() && blocks.Split(kChannel, 2 * kLanes<T>))
    continue;
  std::atomic<bool> accurate = true;
  SumWeightGradient<T, GradientKernel<T>>(problem, blocks, boxes, workers, &accurate);
  return accurate;
}

template bool WinogradWeightGradient<float>(const ConvProblem&, Workers);
template bool WinogradWeightGradient<double>(const ConvProblem&, Workers);

}  // namespace numr
