// Each thread writes 16 bytes. Where those lie within one run of the innermost axis, it loads each
// operand as one pack or one element. Otherwise it steps from element to element.
#include <limits>

#include "common/search_problems.h"
#include "cuda/indexing.cuh"

namespace numr {
namespace {

template <typename Condition, typename T, typename Int, bool kPacked>
struct SelectPack {
  static constexpr int kEach = 1, kSize = kPackBytes / sizeof(T);

  template <typename U>
  NUMR_DEVICE Pack<U, kSize> Load(const U* data, Int item, bool varies) const {
    if (varies) return *reinterpret_cast<const Pack<U, kSize>*>(data + item);
    Pack<U, kSize> pack;
    const U shared = data[item];
    for (U& element : pack.at) element = shared;
    return pack;
  }

  NUMR_DEVICE void operator()(int64_t number) const {
    const Int first = number * kSize;
    auto items = batch(first);
    Pack<Condition, kSize> conditions;
    Pack<T> xs, ys;
    if (kPacked && first <= size - kSize) {
      conditions = Load(condition, items.of[0], batch.inner_stride(0));
      xs = Load(x, items.of[1], batch.inner_stride(1)),
      ys = Load(y, items.of[2], batch.inner_stride(2));
    } else {
#pragma unroll
      for (int j = 0; j < kSize; ++j) {
        conditions.at[j] = condition[items.of[0]], xs.at[j] = x[items.of[1]],
        ys.at[j] = y[items.of[2]];
        if (j + 1 == kSize || j + 1 >= size - first) continue;
        for (int i = 0; i < 3; ++i) items.of[i] += batch.inner_stride(i);
        if (!kPacked && ++items.position == batch.inner_size()) items = batch(first + j + 1);
      }
    }
    for (int j = 0; j < kSize; ++j) xs.at[j] = conditions.at[j] & mask ? xs.at[j] : ys.at[j];
    if (aligned && first <= size - kSize) {
      reinterpret_cast<Pack<T>*>(out)[number] = xs;
    } else {
      for (int j = 0; j < kSize; ++j) {
        if (j < size - first) out[first + j] = xs.at[j];
      }
    }
  }

  const Condition* condition;
  const T *x, *y;
  T* out;
  Condition mask;
  bool aligned;
  Int size;
  DeviceBroadcast<Int> batch;
};

template <typename Condition, typename T>
void WhereAs(Condition mask, const Condition* condition, const T* x, const T* y, T* out,
             const Broadcast& batch, const Workers& workers) {
  constexpr int kSize = kPackBytes / sizeof(T);
  const int64_t size = batch.size(), run = batch.axis(0).size;
  const bool packed = (run == size || run % kSize == 0) && IsPackAligned(condition) &&
                      IsPackAligned(x) && IsPackAligned(y);
  const auto launch = [&]<typename Int, bool kPacked>() {
    ForEach(workers, CeilDiv(size, kSize),
            SelectPack<Condition, T, Int, kPacked>{condition, x, y, out, mask, IsPackAligned(out),
                                                   Int(size), batch});
  };
  if (packed) return launch.template operator()<int64_t, true>();
  // Stepping does enough arithmetic for narrower indices to matter.
  size <= std::numeric_limits<int32_t>::max() ? launch.template operator()<int32_t, false>()
                                              : launch.template operator()<int64_t, false>();
}

}  // namespace

void Where(DType condition_dtype, Input condition, Input x, Input y, Output out,
           const Broadcast& batch, const Workers& workers) {
  if (batch.size() == 0) return;
  VisitWidth(condition.bytes, [&]<typename Condition>() {
    VisitWidth(out.bytes, [&]<typename T>() {
      WhereAs<Condition>(condition_dtype.nonzero_bits(), condition.as<Condition>(), x.as<T>(),
                         y.as<T>(), out.as<T>(), batch, workers);
    });
  });
}

}  // namespace numr
