// Element types, described by their bits rather than by C++ types: kernels that only order or move
// values are then compiled once per width instead of once per dtype.
#pragma once

#include <cstddef>
#include <cstdint>
#include <type_traits>

namespace numr {

struct DType {
  enum Kind { kUnsigned, kSigned, kFloat };  // bool is an unsigned byte

  Kind kind;
  int bytes;
  uint64_t largest_number = 0;  // floats: every greater magnitude is a NaN
  int mantissa_bits = 0;

  constexpr bool is_float() const { return kind == kFloat; }
  constexpr uint64_t sign_bit() const { return uint64_t{1} << (8 * bytes - 1); }
  constexpr uint64_t all_bits() const { return sign_bit() * 2 - 1; }
  constexpr uint64_t largest_integer() const { return all_bits() >> (kind == kSigned); }
  // A value is zero when none of these bits is set: -0 is zero, and NaNs and subnormals are not.
  constexpr uint64_t nonzero_bits() const { return all_bits() >> is_float(); }
  constexpr bool operator==(const DType&) const = default;
};

template <typename T>
inline constexpr DType kFloatDType =
    sizeof(T) == 4 ? DType{DType::kFloat, 4, 0x7f80'0000, 23}
                   : DType{DType::kFloat, 8, 0x7ff0'0000'0000'0000, 52};

template <typename T>
using Signed = std::make_signed_t<T>;
template <typename T>
using Unsigned = std::make_unsigned_t<T>;

template <typename T>
inline constexpr int kBitsOf = 8 * sizeof(T);

// Calls `visit.operator()<Bits>()` with the unsigned integer type that is `bytes` wide.
template <typename Visitor>
constexpr decltype(auto) VisitWidth(int bytes, Visitor&& visit) {
  switch (bytes) {
    case 1:
      return visit.template operator()<uint8_t>();
    case 2:
      return visit.template operator()<uint16_t>();
    case 4:
      return visit.template operator()<uint32_t>();
    default:
      return visit.template operator()<uint64_t>();
  }
}

// Calls `visit.operator()<Int>()` with the C++ type of an integer dtype.
template <typename Visitor>
constexpr void VisitInteger(DType dtype, Visitor&& visit) {
  VisitWidth(dtype.bytes, [&]<typename Bits>() {
    dtype.kind == DType::kSigned ? visit.template operator()<Signed<Bits>>()
                                 : visit.template operator()<Bits>();
  });
}

// Calls `visit.operator()<Index>()` with the integer type of indices that are `bytes` wide.
template <typename Visitor>
constexpr void VisitIndex(int bytes, Visitor&& visit) {
  bytes == 4 ? visit.template operator()<int32_t>() : visit.template operator()<int64_t>();
}

// A pointer to elements whose width is known only at run time. Null stands for an unwanted output.
template <typename Byte>
struct BasicElements {
  Byte* data = nullptr;
  int bytes = 0;

  template <typename T>
  static BasicElements Of(T* elements) {
    return {reinterpret_cast<Byte*>(elements), sizeof(T)};
  }
  template <typename T>
  constexpr auto* as() const {
    return reinterpret_cast<std::conditional_t<std::is_const_v<Byte>, const T, T>*>(data);
  }
  constexpr BasicElements operator+(int64_t count) const {
    return {data ? data + count * bytes : data, bytes};
  }
  constexpr explicit operator bool() const { return data != nullptr; }
  template <typename Other>
    requires std::is_const_v<Other>
  constexpr operator BasicElements<Other>() const {
    return {data, bytes};
  }
};
using Input = BasicElements<const std::byte>;
using Output = BasicElements<std::byte>;

}  // namespace numr
