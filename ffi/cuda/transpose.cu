// A block reads a tile by rows into shared memory, and writes it by columns. The tile is as square
// as the array allows.
#include "cuda/indexing.cuh"
#include "cuda/transpose.cuh"

namespace numr {
namespace {

constexpr int kItems = 16, kTileBits = CeilLog2(kItems * kBlock);

template <typename T>
__global__ void __launch_bounds__(kBlock)
    TransposeTiles(const T* input, AxisShape shape, SpanOrder tiles, int column_bits, T* output) {
  const int row_bits = kTileBits - column_bits, pitch = (1 << column_bits) + 1;
  const auto place = tiles(blockIdx.x);
  const int64_t top = place.span << row_bits, left = place.column << column_bits;
  const int rows = std::min<int64_t>(shape.length - top, 1 << row_bits),
            columns = std::min<int64_t>(shape.inner - left, 1 << column_bits);
  input += place.outer * shape.slab() + top * shape.inner + left;
  output += place.outer * shape.slab() + left * shape.length + top;

  const auto for_each = [](int minor_bits, int majors, int minors, auto visit) {
#pragma unroll
    for (int j = 0; j < kItems; ++j) {
      const int slot = j * kBlock + threadIdx.x;
      const int major = slot >> minor_bits, minor = slot & ((1 << minor_bits) - 1);
      if (major < majors && minor < minors) visit(j, major, minor);
    }
  };
  T* const tile = DynamicShared<T>();
  T items[kItems];
  for_each(column_bits, rows, columns,
           [&](int j, int row, int column) { items[j] = input[row * shape.inner + column]; });
  for_each(column_bits, rows, columns,
           [&](int j, int row, int column) { tile[row * pitch + column] = items[j]; });
  __syncthreads();
  for_each(row_bits, columns, rows, [&](int, int column, int row) {
    output[column * shape.length + row] = tile[row * pitch + column];
  });
}

}  // namespace

void Transpose(AxisShape shape, Input input, Output output, const Workers& workers) {
  const int column_bits =
      std::min(CeilLog2(shape.inner), std::max(kTileBits / 2, kTileBits - CeilLog2(shape.length)));
  const int rows = 1 << (kTileBits - column_bits), columns = 1 << column_bits;
  const int64_t down = CeilDiv(shape.length, rows), across = CeilDiv(shape.inner, columns);
  VisitWidth(input.bytes, [&]<typename T>() {
    workers.Launch(TransposeTiles<T>,
                   {shape.outer * down * across, kBlock, rows * (columns + 1) * input.bytes},
                   input.as<T>(), shape, {down, across}, column_bits, output.as<T>());
  });
}

}  // namespace numr
