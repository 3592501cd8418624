// Along the innermost axis each operand is either contiguous or constant. One loop serves both: it
// takes short steps, and a constant operand is a single step's worth of copies that never advances.
//
// Where that axis is short, several runs of it go through the loop together. An operand that is not
// contiguous over them is first expanded in the L1 cache, and kept for as long as it stays the
// same.
#include <algorithm>

#include "common/search_problems.h"
#include "cpu/memory.h"
#include "cpu/parallel.h"
#include "cpu/simd.h"

namespace numr {
namespace {

constexpr int64_t kStep = 64;     // elements: whole vectors of every width
constexpr int64_t kBlock = 1024;  // elements of short runs that go together
constexpr int64_t kShortRun = 2 * kStep;
constexpr int64_t kBytesPerCycle = 4;  // of output

struct Block {
  int64_t rows, columns;
  bool operator==(const Block&) const = default;
};

// A step of a block, from its element i on, is at data[i & mask].
template <typename T>
struct Stream {
  const T* data;
  int64_t mask;

  bool constant() const { return mask == 0; }
  const T* At(int64_t i) const { return data + (i & mask); }
};

template <typename T>
class BlockReader {
 public:
  BlockReader(Input data, const Broadcast& batch, int operand)
      : data_(data.as<T>()),
        column_stride_(batch.axis(0).strides[operand]),
        row_stride_(batch.axis(1).strides[operand]) {}

  Stream<T> Read(int64_t item, Block block) {
    const T* const first = data_ + item;
    if (column_stride_ == 1 && (block.rows == 1 || row_stride_ == block.columns))
      return {first, -1};
    const bool constant = column_stride_ == 0 && (block.rows == 1 || row_stride_ == 0);
    if (constant) block = {1, kStep};
    if (first != expanded_from_ || block != expanded_) Expand(first, block);
    return {buffer_, constant ? 0 : -1};
  }

 private:
  void Expand(const T* first, Block block) {
    for (int64_t row = 0; row < block.rows; ++row) {
      const T* const from = first + row * row_stride_;
      T* const to = buffer_ + row * block.columns;
      if (column_stride_ == 0) {
        for (int64_t i = 0; i < block.columns; i += kLanes<T>) Store(to + i, Splat(*from));
      } else if (column_stride_ == 1) {
        std::copy_n(from, block.columns, to);
      } else {
        for (int64_t i = 0; i < block.columns; ++i) to[i] = from[i * column_stride_];
      }
    }
    expanded_from_ = first;
    expanded_ = block;
  }

  const T* data_;
  int64_t column_stride_, row_stride_;
  const T* expanded_from_ = nullptr;
  Block expanded_{};
  alignas(kCacheLineBytes) T buffer_[kBlock + kLanes<T>];
};

template <typename Condition, typename T>
void Select(Stream<Condition> condition, Condition nonzero_bits, Stream<T> x, Stream<T> y,
            int64_t count, T* out) {
  if (condition.constant()) x = y = *condition.data & nonzero_bits ? x : y;  // reads only one
  const auto step = [&](int64_t at, int64_t size) NUMR_INLINE_LAMBDA {
    const Condition* const conditions = condition.At(at);
    const T *const xs = x.At(at), *const ys = y.At(at);
#pragma omp simd
    for (int64_t i = 0; i < size; ++i) {
      const T if_true = xs[i], if_false = ys[i];
      out[at + i] = Condition(conditions[i] & nonzero_bits) == 0 ? if_false : if_true;
    }
  };
  int64_t at = 0;
  for (; at + kStep < count; at += kStep) step(at, kStep);
  // The last step goes back to fit.
  count < kStep ? step(0, count) : step(count - kStep, kStep);
}

template <typename Condition, typename T>
void WhereAs(Condition nonzero_bits, Input condition, Input x, Input y, T* out,
             const Broadcast& batch, Workers workers) {
  const int64_t width = batch.axis(0).size, height = batch.axis(1).size;
  const bool short_runs = width < kShortRun;
  // Only an operand that holds copies for several devices can have a longer stride.
  const int64_t most_columns = std::ranges::max(batch.axis(0).strides) > 1 ? kBlock : width;
  // Threads divide the elements of long runs, and short runs whole.
  const int64_t unit = short_runs ? width : 1;
  ParallelRanges(workers, batch.size() / unit, kBlock / unit, [&](int64_t begin, int64_t end) {
    BlockReader<Condition> conditions(condition, batch, 0);
    BlockReader<T> xs(x, batch, 1), ys(y, batch, 2);
    for (int64_t at = begin; at < end;) {
      const Block block =
          short_runs ? Block{std::min({kBlock / width, height - at % height, end - at}), width}
                     : Block{1, std::min({most_columns, width - at % width, end - at})};
      const auto items = batch.Items(at * unit);
      Select(conditions.Read(items[0], block), nonzero_bits, xs.Read(items[1], block),
             ys.Read(items[2], block), block.rows * block.columns, out + at * unit);
      at += short_runs ? block.rows : block.columns;
    }
  });
}

}  // namespace

void Where(DType condition_dtype, Input condition, Input x, Input y, Output out,
           const Broadcast& batch, const Workers& available) {
  if (batch.size() == 0) return;
  const Workers workers = available.For(batch.size() * out.bytes / kBytesPerCycle);
  VisitWidth(condition.bytes, [&]<typename Condition>() {
    VisitWidth(out.bytes, [&]<typename T>() {
      WhereAs<Condition>(condition_dtype.nonzero_bits(), condition, x, y, out.as<T>(), batch,
                         workers);
    });
  });
}

}  // namespace numr
