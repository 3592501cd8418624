// The direct weight gradient: the forward product with pixels as its steps.
//
//   lanes      rows             vectors           steps
//   channels   channels, taps   output channels   pixels
//   inputs     output channels  channels, taps    pixels
//   pixels     channels, taps   output channels   runs of pixels, whose lanes are added at the end
#include "cpu/conv/gradient_sum.h"
#include "cpu/conv/passes.h"
#include "cpu/conv/window.h"
#include "cpu/simd.h"

namespace numr {
namespace {

// A block's sums, and a box's two windows, share the L2 cache.
constexpr int64_t kBlockBytes = 192 << 10;
constexpr int64_t kBoxBytes = 192 << 10;
constexpr int64_t kLeastPixels = 64;  // to pay for updating the sums
// Each row of sums passes over the box's gradient again, so a vector's share should stay in L1.
constexpr int64_t kMostSteps = 256;

// Of the sums.
constexpr int InnerAxis(Lanes lanes) { return lanes == Lanes::kInputs ? kChannel : kFilter; }

template <typename T>
class BlockKernel {
 public:
  BlockKernel(const ConvProblem& problem, const Extents& block, const Extents& box, Lanes lanes)
      : geometry_(problem.geometry),
        lanes_(lanes),
        x_(geometry_, problem.x, ChannelsOf({{}, block}, kChannel, {{}, box}).size,
           lanes == Lanes::kPixels, Aliasing::kNever),
        dy_(ReadingOutput(geometry_), problem.y, ChannelsOf({{}, block}, kFilter, {{}, box}).size,
            lanes == Lanes::kPixels, Aliasing::kNever) {
    // With pixels in the lanes, each sum is a whole vector.
    const int inner = InnerAxis(lanes), width = lanes == Lanes::kPixels ? kLanes<T> : 1;
    strides_ = SumStrides(problem.w, block, inner, RoundUp(block[inner] * width, kLanes<T>));
    strides_[inner] = width;
    size_ = block[kGroup] * strides_[kGroup];
  }

  int64_t size() const { return size_; }

  void Add(const Box& block, const Box& box, T* sums) {
    if (block.size != listed_block_) ListSums(block.size);
    if (box.size != listed_box_) ListSteps(box.size);
    const T* const x = x_.Load(ChannelsOf(block, kChannel, box));
    const T* const dy = dy_.Load(ChannelsOf(block, kFilter, box));
    for (int64_t group = 0; group < block.size[kGroup]; ++group) {
      const Step at = Oriented(group * x_.step(kGroup), group * dy_.step(kGroup));
      const Products<T> products{(lanes_ == Lanes::kInputs ? dy : x) + at.a,
                                 (lanes_ == Lanes::kInputs ? x : dy) + at.b,
                                 sums + group * strides_[kGroup],
                                 steps_,
                                 std::ssize(a_rows_),
                                 std::ssize(b_vectors_),
                                 a_rows_.data(),
                                 c_rows_.data(),
                                 b_vectors_.data(),
                                 c_vectors_.data(),
                                 lanes_ == Lanes::kPixels ? Factor::kVector : Factor::kScalar,
                                 Products<T>::kAccumulate};
      products.Run();
      if (!row_ends_.empty()) AddRowEnds(products, box.size[kColumn] % kLanes<T>);
    }
  }

  View Finish(const Box&, T* sums) const {
    if (lanes_ == Lanes::kPixels) AddUpLanes(sums, size_);
    return View::Of(sums, strides_);
  }

 private:
  Step Oriented(int64_t x, int64_t dy) const {
    return lanes_ == Lanes::kInputs ? Step{dy, x} : Step{x, dy};
  }

  void ListSums(const Extents& block) {
    listed_block_ = block;
    const int64_t channels = lanes_ == Lanes::kInputs ? kLanes<T> : 1,
                  filters = lanes_ == Lanes::kChannels ? kLanes<T> : 1;  // at a time
    a_rows_.clear(), c_rows_.clear();
    for (int64_t row = 0; row < geometry_.rows.taps; ++row) {
      for (int64_t column = 0; column < geometry_.columns.taps; ++column) {
        for (int64_t channel = 0; channel < block[kChannel]; channel += channels) {
          a_rows_.push_back(x_.Tap(row, column) + channel * x_.step(kChannel));
          c_rows_.push_back(row * strides_[kRow] + column * strides_[kColumn] +
                            channel * strides_[kChannel]);
        }
      }
    }
    b_vectors_ = Progression(CeilDiv(block[kFilter], filters), filters * dy_.step(kChannel));
    c_vectors_ = Progression(b_vectors_.size(), filters * strides_[kFilter]);
    if (lanes_ == Lanes::kInputs) a_rows_.swap(b_vectors_), c_rows_.swap(c_vectors_);
  }

  void ListSteps(const Extents& size) {
    listed_box_ = size;
    steps_.clear(), row_ends_.clear();
    const int64_t width = lanes_ == Lanes::kPixels ? kLanes<T> : 1;
    const View x{nullptr, {}, x_.steps()}, dy{nullptr, {}, dy_.steps()};
    for (Extents at{}; at[kImage] < size[kImage]; ++at[kImage]) {
      for (at[kRow] = 0; at[kRow] < size[kRow]; ++at[kRow]) {
        for (at[kColumn] = 0; at[kColumn] < size[kColumn]; at[kColumn] += width) {
          (at[kColumn] + width <= size[kColumn] ? steps_ : row_ends_)
              .push_back(Oriented(x.Offset(at), dy.Offset(at)));
        }
      }
    }
  }

  // The last pixels of each row, which do not fill a vector. The junk past them stays in its own
  // lanes, which are dropped: multiplying it by zero would not remove a NaN.
  void AddRowEnds(const Products<T>& p, int64_t pixels) const {
    const auto present = Iota<T>() < T(pixels);
    for (int64_t row = 0; row < p.rows; ++row) {
      for (int64_t v = 0; v < p.vectors; ++v) {
        Vec<T> sum{};
        for (const Step step : row_ends_)
          sum += Load(p.a + p.a_rows[row] + step.a) * Load(p.b + p.b_vectors[v] + step.b);
        T* const c = p.c + p.c_rows[row] + p.c_vectors[v];
        Store(c, Load(c) + (present ? sum : Vec<T>{}));
      }
    }
  }

  const ConvGeometry& geometry_;
  const Lanes lanes_;
  Window<T> x_, dy_;
  Extents strides_{};  // of the sums
  int64_t size_;
  Extents listed_block_{}, listed_box_{};
  Offsets a_rows_, c_rows_, b_vectors_, c_vectors_;
  std::vector<Step> steps_, row_ends_;
};

}  // namespace

template <typename T>
void DenseWeightGradient(const ConvProblem& problem, Lanes lanes, Workers workers) {
  const ConvGeometry& g = problem.geometry;
  const int64_t width = lanes == Lanes::kPixels ? kLanes<T> : 1;
  const bool planar = IsPlanar(problem.x, g.input()) && IsPlanar(problem.y, g.output());
  // Planes are read one group after another, and adjacent channels many at a time.
  const int64_t least_groups = planar ? 1 : CeilDiv(128, g.in_channels);
  Boxes blocks(g.weights());
  blocks.SetUnit(InnerAxis(lanes), kLanes<T> / width);
  while (blocks.Split(kGroup, least_groups)) continue;
  for (bool split = true; split;) {
    const Extents size = blocks.largest();
    const bool few =
        blocks.count() < workers.count() && Pixels(g.output()) < 2 * kLeastPixels * workers.count();
    if (!few && Volume(size) * width * int64_t{sizeof(T)} <= kBlockBytes) break;
    const int longer = size[kFilter] > 2 * size[kChannel] ? kFilter : kChannel;
    split =
        blocks.Split(kGroup) || blocks.Split(longer) || blocks.Split(kFilter + kChannel - longer);
  }

  const Box block{{}, blocks.largest()};
  Boxes boxes({g.images, 1, 1, g.rows.output, g.columns.output});
  boxes.SetUnit(kColumn, width);
  for (bool split = true; split;) {
    const Box box{{}, boxes.largest()};
    const int64_t bytes = Window<T>::Bytes(g, ChannelsOf(block, kChannel, box).size) +
                          Volume(ChannelsOf(block, kFilter, box).size) * sizeof(T);
    if (bytes <= kBoxBytes && Pixels(box.size) <= kMostSteps * width * 3 / 2 &&
        boxes.count() * blocks.count() >= workers.count())
      break;
    split = boxes.SplitPixels(g, kLeastPixels, 4 * width);
  }
  SumWeightGradient<T, BlockKernel<T>>(problem, blocks, boxes, workers, lanes);
}

template void DenseWeightGradient<float>(const ConvProblem&, Lanes, Workers);
template void DenseWeightGradient<double>(const ConvProblem&, Lanes, Workers);

}  // namespace numr
