// A thread writes 16 bytes at a time. Where those lie within one run of the innermost axis, it
// loads each operand as one pack or one element. Otherwise it steps from element to element.
#include "common/search_problems.h"
#include "cuda/indexing.cuh"

namespace numr {
namespace {

constexpr int kPacks = 2;  // in flight on a thread

template <typename Flag, typename T, typename Int>
struct Selector {
  static constexpr int kEach = 1, kSize = kPackBytes / sizeof(T);

  struct Operands {
    Pack<Flag, kSize> flags;
    Pack<T> xs, ys;
  };

  NUMR_DEVICE Operands LoadPacks(Int number) const {
    const auto items = batch(number * kSize);
    const auto load = [&]<typename U>(const U* data, int operand) {
      data += items.of[operand];
      if (batch.inner_stride(operand)) return *reinterpret_cast<const Pack<U, kSize>*>(data);
      Pack<U, kSize> pack;
      for (U& element : pack.at) element = *data;
      return pack;
    };
    return {load(flags, 0), load(x, 1), load(y, 2)};
  }

  NUMR_DEVICE Pack<T> Select(Operands o) const {
    for (int j = 0; j < kSize; ++j) o.xs.at[j] = o.flags.at[j] & mask ? o.xs.at[j] : o.ys.at[j];
    return o.xs;
  }

  // Writes a pack by stepping.
  NUMR_DEVICE void operator()(int64_t number) const {
    const Int first = number * kSize;
    auto items = batch(first);
    Operands o;
#pragma unroll
    for (int j = 0; j < kSize; ++j) {
      o.flags.at[j] = flags[items.of[0]], o.xs.at[j] = x[items.of[1]], o.ys.at[j] = y[items.of[2]];
      if (j + 1 == kSize || j + 1 >= size - first) continue;
      for (int i = 0; i < 3; ++i) items.of[i] += batch.inner_stride(i);
      if (++items.position == batch.inner_size()) items = batch(first + j + 1);
    }
    const Pack<T> chosen = Select(o);
    if (aligned && first <= size - kSize) {
      reinterpret_cast<Pack<T>*>(out)[number] = chosen;
    } else {
      for (int j = 0; j < kSize; ++j) {
        if (j < size - first) out[first + j] = chosen.at[j];
      }
    }
  }

  const Flag* flags;
  const T *x, *y;
  T* out;
  Flag mask;
  bool aligned;
  Int size;
  DeviceBroadcast<Int> batch;
};

template <typename Flag, typename T, typename Int>
__global__ void __launch_bounds__(kBlock)
    SelectPacks(const __grid_constant__ Selector<Flag, T, Int> s) {
  const Int first = Int(blockIdx.x) * kPacks * kBlock + threadIdx.x, whole = s.size / s.kSize;
  decltype(s.LoadPacks(0)) operands[kPacks];
#pragma unroll
  for (int j = 0; j < kPacks; ++j)
    operands[j] = s.LoadPacks(std::min<Int>(first + j * kBlock, whole - 1));
#pragma unroll
  for (int j = 0; j < kPacks; ++j) {
    if (first + j * kBlock < whole)
      reinterpret_cast<Pack<T>*>(s.out)[first + j * kBlock] = s.Select(operands[j]);
  }
  if (const Int i = whole * s.kSize + first; i < s.size) {  // only a single axis leaves such a tail
    const auto items = s.batch(i);
    s.out[i] = s.flags[items.of[0]] & s.mask ? s.x[items.of[1]] : s.y[items.of[2]];
  }
}

template <typename Flag, typename T, typename Int>
void WhereAs(Flag mask, const Flag* flags, const T* x, const T* y, T* out, const Broadcast& batch,
             const Workers& workers) {
  constexpr int kSize = kPackBytes / sizeof(T);
  const int64_t size = batch.size(), run = batch.axis(0).size;
  const Selector<Flag, T, Int> selector{flags,     x,    y, out, mask, IsPackAligned(out),
                                        Int(size), batch};
  const bool packed = size >= kSize && (run == size || run % kSize == 0) && IsPackAligned(flags) &&
                      IsPackAligned(x) && IsPackAligned(y) && IsPackAligned(out);
  if (!packed) return ForEach(workers, CeilDiv(size, kSize), selector);
  workers.Launch(SelectPacks<Flag, T, Int>, {CeilDiv(size / kSize, kPacks * kBlock)}, selector);
}

}  // namespace

void Where(DType condition_dtype, Input condition, Input x, Input y, Output out,
           const Broadcast& batch, const Workers& workers) {
  if (batch.size() == 0) return;
  VisitWidth(condition.bytes, [&]<typename Flag>() {
    VisitWidth(out.bytes, [&]<typename T>() {
      // There is enough arithmetic for narrower indices to matter.
      (batch.size() >> 30 ? WhereAs<Flag, T, int64_t>
                          : WhereAs<Flag, T, int32_t>)(condition_dtype.nonzero_bits(),
                                                       condition.as<Flag>(), x.as<T>(), y.as<T>(),
                                                       out.as<T>(), batch, workers);
    });
  });
}

}  // namespace numr
