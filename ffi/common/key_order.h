// The orders that the library ranks by, as maps from a value's bits to a signed integer key.
// Integer keys serve every dtype, and are immune to XLA's flushing of subnormal floats.
#pragma once

#include "common/dtype.h"

namespace numr {

struct Order {
  bool descending = false;
  // Floats only. Total, as in top_k: -NaN < -inf < -0 < +0 < +inf < +NaN. Otherwise, as in sort:
  // -0 ties with +0, and all NaNs tie and are greatest.
  bool total = false;
};

// Keys narrower than 32 bits are widened wherever they are stored for comparison.
template <typename Int>
using WideKey = std::conditional_t<sizeof(Int) == 8, int64_t, int32_t>;

// `Key` is the signed integer of the dtype's width. The maps also take SIMD vectors of it.
template <typename Key>
class KeyOrder {
 public:
  constexpr KeyOrder(DType dtype, Order order)
      : magnitude_(dtype.is_float() ? dtype.sign_bit() - 1 : 0),
        flip_((dtype.kind == DType::kUnsigned ? dtype.sign_bit() : 0) ^
              (order.descending ? dtype.all_bits() : 0)),
        largest_number_(dtype.largest_number),
        merges_(dtype.is_float() && !order.total) {}

  // Whether different bit patterns can tie.
  constexpr bool merges() const { return merges_; }

  // The key where !merges(). Flipping a negative float's magnitude gives two's complement order.
  template <typename V>
  constexpr V Distinct(V bits) const {
    return (bits < 0 ? V(bits ^ magnitude_) : bits) ^ flip_;
  }

  // The key where merges().
  template <typename V>
  constexpr V Merged(V bits) const {
    const V magnitude = bits & magnitude_;
    const V number = bits < 0 ? V(-magnitude) : magnitude;
    return (magnitude > largest_number_ ? V(V{} + Key(largest_number_ + 1)) : number) ^ flip_;
  }

  template <typename V>
  constexpr V operator()(V bits) const {
    return merges_ ? Merged(bits) : Distinct(bits);
  }

  // The inverse of Distinct.
  constexpr Key BitsOf(Key key) const { return Distinct<Key>(key ^ flip_) ^ flip_; }

  // Where merges(): the two keys that stand for several bit patterns, and the bits of any other.
  constexpr Key zero() const { return flip_; }
  constexpr Key nan() const { return Key(largest_number_ + 1) ^ flip_; }
  constexpr Key BitsOfNumber(Key key) const {
    const Key number = key ^ flip_;
    return number < 0 ? Key(-number | ~magnitude_) : number;
  }

 private:
  Key magnitude_;
  Key flip_;
  Key largest_number_;
  bool merges_;
};

}  // namespace numr
