#pragma once

#include <cstdint>

namespace numr {

// For a table of bit patterns. Take the slot from its high bits.
template <typename Bits>
constexpr uint32_t Hash(Bits bits) {
  const uint32_t folded = uint32_t(bits) + uint32_t(uint64_t{bits} >> 32) * 0x85eb'ca6b;
  return (folded ^ folded >> 15) * 0x9e37'79b1;
}

}  // namespace numr
