// The complement of a negative index is its distance from the end, whose coordinates mirror its
// own.
#include "cuda/search/unravel.cuh"

namespace numr {
namespace {

template <typename T>
struct UnravelEach {
  static constexpr int kEach = 4;

  NUMR_DEVICE void operator()(int64_t i) const {
    const auto items = batch(i);
    const T index = __ldg(indices + items.of[0]), *const own = extents + items.of[1] * out.rank();
    const T sign = std::is_signed_v<T> ? index >> (kBitsOf<T> - 1) : 0;
    if (out.Unravel(index ^ sign, own, i, sign)) return;
    for (int axis = 0; axis < out.rank(); ++axis)
      out.Store(axis, i, sign ? 0 : std::max<T>(own[axis], 1) - 1);
  }

  const T *indices, *extents;
  DeviceCoordinates<T> out;
  DeviceBroadcast<> batch;
};

}  // namespace

void UnravelIndex(DType dtype, Input indices, Input extents, Coordinates coordinates,
                  const Broadcast& batch, const Workers& workers) {
  VisitInteger(dtype, [&]<typename T>() {
    if constexpr (sizeof(T) >= 4) {
      ForEach(workers, batch.size(),
              UnravelEach<T>{indices.as<T>(), extents.as<T>(), DeviceCoordinates<T>(coordinates),
                             batch});
    }
  });
}

}  // namespace numr
