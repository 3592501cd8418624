// The output is made in blocks that stay in the L1 cache: part of the innermost axis, or several
// whole runs of it. An operand that is contiguous over a block is read in place. Any other is
// expanded into a block of its own, which is kept for as long as it stays the same: a scalar is
// expanded once. So a single select loop serves every way to broadcast.
#include <algorithm>

#include "cpu/memory.h"
#include "cpu/search/search.h"
#include "cpu/simd.h"

namespace numr {
namespace {

constexpr int64_t kBlock = 1024;
constexpr int64_t kBytesPerCycle = 4;  // of output

struct Block {
  int64_t rows, columns;
  bool operator==(const Block&) const = default;
};

template <typename T>
class BlockReader {
 public:
  BlockReader(Input data, const Broadcast& batch, int operand)
      : data_(data.as<T>()),
        column_stride_(batch.axis(0).strides[operand]),
        row_stride_(batch.axis(1).strides[operand]) {}

  const T* Read(int64_t item, Block block) {
    const T* const first = data_ + item;
    if (column_stride_ == 1 && (block.rows == 1 || row_stride_ == block.columns)) return first;
    if (first == expanded_from_ && block == expanded_) return buffer_;
    for (int64_t row = 0; row < block.rows; ++row) {
      const T* const from = first + row * row_stride_;
      T* const to = buffer_ + row * block.columns;
      if (column_stride_ == 0) {
        for (int64_t i = 0; i < block.columns; i += kLanes<T>) Store(to + i, Splat(*from));
      } else {
        for (int64_t i = 0; i < block.columns; ++i) to[i] = from[i * column_stride_];
      }
    }
    expanded_from_ = first;
    expanded_ = block;
    return buffer_;
  }

 private:
  const T* data_;
  int64_t column_stride_, row_stride_;
  const T* expanded_from_ = nullptr;
  Block expanded_{};
  alignas(kCacheLineBytes) T buffer_[kBlock + kLanes<T>];
};

template <typename Condition, typename T>
void WhereAs(Condition nonzero_bits, Input condition, Input x, Input y, T* out,
             const Broadcast& batch, Workers workers) {
  const int64_t width = batch.axis(0).size, height = batch.axis(1).size;
  const int64_t most_rows = std::max<int64_t>(kBlock / width, 1);
  // Threads divide the elements of long runs, and short runs whole.
  const int64_t unit = most_rows > 1 ? width : 1;
  ParallelRanges(workers, batch.size() / unit, kBlock / unit, [&](int64_t begin, int64_t end) {
    BlockReader<Condition> conditions(condition, batch, 0);
    BlockReader<T> xs(x, batch, 1), ys(y, batch, 2);
    for (int64_t at = begin * unit, stop = end * unit; at < stop;) {
      const Block block =
          most_rows > 1
              ? Block{std::min({most_rows, height - at / width % height, (stop - at) / width}),
                      width}
              : Block{1, std::min({kBlock, width - at % width, stop - at})};
      const auto items = batch.Items(at);
      const Condition* const chosen = conditions.Read(items[0], block);
      const T *const if_true = xs.Read(items[1], block), *const if_false = ys.Read(items[2], block);
      T* const to = out + at;
      const int64_t count = block.rows * block.columns;
#pragma omp simd
      for (int64_t i = 0; i < count; ++i) {
        const T a = if_true[i], b = if_false[i];
        to[i] = Condition(chosen[i] & nonzero_bits) ? a : b;
      }
      at += count;
    }
  });
}

}  // namespace

void Where(DType condition_dtype, Input condition, Input x, Input y, Output out,
           const Broadcast& batch, Workers workers) {
  if (batch.size() == 0) return;
  workers = workers.For(batch.size() * out.bytes / kBytesPerCycle);
  VisitWidth(condition.bytes, [&]<typename Condition>() {
    VisitWidth(out.bytes, [&]<typename T>() {
      WhereAs<Condition>(condition_dtype.nonzero_bits(), condition, x, y, out.as<T>(), batch,
                         workers);
    });
  });
}

}  // namespace numr
