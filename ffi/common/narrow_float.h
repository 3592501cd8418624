// Conversions between float32 and the narrower floats, without branches so that loops vectorise.
// They pass through no subnormal float32, which XLA's threads would flush.
#pragma once

#include <bit>

#include "common/dtype.h"

namespace numr {

struct BFloat16Format {
  constexpr float Decode(uint32_t bits) const { return std::bit_cast<float>(bits << 16); }
  constexpr uint32_t Encode(float value) const {
    const uint32_t bits = std::bit_cast<uint32_t>(value);
    const bool is_nan = int32_t(bits & 0x7fff'ffff) > 0x7f80'0000;
    return (is_nan ? bits | 0x40'0000 : bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
};

// float16 and the float8 types, whose exponents are narrower than float32's.
class NarrowFormat {
 public:
  explicit constexpr NarrowFormat(DType dtype)
      : sign_(dtype.sign_bit()),
        sign_shift_(32 - 8 * dtype.bytes),
        shift_(23 - dtype.mantissa_bits),
        least_normal_(1 << dtype.mantissa_bits),
        largest_(dtype.largest_number),
        // A format without an infinity has a full mantissa in its largest number, and overflows to
        // NaN.
        overflow_(largest_ % least_normal_ ? largest_ + 1 : largest_),
        rebias_((128 - sign_ / least_normal_ / 2) << 23),
        subnormal_unit_(std::bit_cast<float>(rebias_ + ((1 - dtype.mantissa_bits) << 23))) {}

  constexpr float Decode(int32_t bits) const {
    const int32_t magnitude = bits & (sign_ - 1);
    const int32_t subnormal = std::bit_cast<int32_t>(magnitude * subnormal_unit_);
    const int32_t special = magnitude > largest_ ? 0x7fc0'0000 : 0x7f80'0000;
    int32_t wide = Blend(magnitude < least_normal_, subnormal, (magnitude << shift_) + rebias_);
    wide = Blend(magnitude >= overflow_, special, wide);
    return std::bit_cast<float>(wide | (bits & sign_) << sign_shift_);
  }

  // Rounds to nearest, ties to even.
  constexpr uint32_t Encode(float value) const {
    const uint32_t bits = std::bit_cast<uint32_t>(value);
    const int32_t magnitude = bits & 0x7fff'ffff;
    const int32_t normal =
        (magnitude - rebias_ + (1 << (shift_ - 1)) - 1 + (magnitude >> shift_ & 1)) >> shift_;
    // Adding a number whose last place is the subnormal unit makes the hardware round to that.
    const float anchor = subnormal_unit_ * (1 << 23);
    const int32_t subnormal = std::bit_cast<int32_t>(std::bit_cast<float>(magnitude) + anchor) -
                              std::bit_cast<int32_t>(anchor);
    int32_t narrow =
        Blend(magnitude < rebias_ + (1 << 23), subnormal, normal < overflow_ ? normal : overflow_);
    narrow = Blend(magnitude > 0x7f80'0000, sign_ - 1, narrow);
    return narrow | (bits >> sign_shift_ & sign_);
  }

 private:
  // With ?: the compiler would make the float arithmetic conditional, and then not vectorise it.
  static constexpr int32_t Blend(bool condition, int32_t a, int32_t b) {
    return (a & -int32_t{condition}) | (b & (int32_t{condition} - 1));
  }

  int32_t sign_, sign_shift_, shift_, least_normal_, largest_, overflow_, rebias_;
  float subnormal_unit_;
};

// Calls `visit.operator()<Bits>(format)` for a float dtype of one or two bytes.
template <typename Visitor>
constexpr void VisitNarrowFloat(DType dtype, Visitor&& visit) {
  if (dtype.bytes == 1) return visit.template operator()<uint8_t>(NarrowFormat(dtype));
  dtype.mantissa_bits == 7 ? visit.template operator()<uint16_t>(BFloat16Format())
                           : visit.template operator()<uint16_t>(NarrowFormat(dtype));
}

}  // namespace numr
