// What the vector extensions cannot express well: lane masks as bits, compression, permutation, and
// vectors assembled from 16-byte pieces. This is the only file that names an instruction.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <limits>

#include "cpu/simd.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace numr {

// Stops the compiler from loading a vector or a LaneMask again for each of its uses.
template <typename V>
NUMR_INLINE void KeepInRegister([[maybe_unused]] V& v) {
#ifdef __x86_64__
  if constexpr (std::is_integral_v<V>) {
    asm("" : "+Yk"(v));
  } else {
    asm("" : "+v"(v));
  }
#endif
}

// Bit i is set where a[i] > b[i]. Lanes are signed integers.
template <typename V>
NUMR_INLINE uint64_t GreaterBits(V a, V b) {
  [[maybe_unused]] constexpr int kBytes = sizeof(LaneOf<V>);
#if defined(__AVX512F__)
  // GCC 12 may spill a narrow mask and reload it as 64 bits, if one pattern compares and widens.
  const auto widen = [](auto mask)
                         NUMR_INLINE_LAMBDA -> uint64_t { return KeepInRegister(mask), mask; };
  if constexpr (kBytes == 1) return widen(_mm512_cmpgt_epi8_mask(__m512i(a), __m512i(b)));
  if constexpr (kBytes == 2) return widen(_mm512_cmpgt_epi16_mask(__m512i(a), __m512i(b)));
  if constexpr (kBytes == 4) return widen(_mm512_cmpgt_epi32_mask(__m512i(a), __m512i(b)));
  if constexpr (kBytes == 8) return widen(_mm512_cmpgt_epi64_mask(__m512i(a), __m512i(b)));
#elif defined(__AVX2__)
  const __m256i mask = __m256i(a > b);
  if constexpr (kBytes == 1) return uint32_t(_mm256_movemask_epi8(mask));
  if constexpr (kBytes == 2) {
    return uint32_t(_mm_movemask_epi8(
        _mm_packs_epi16(_mm256_castsi256_si128(mask), _mm256_extracti128_si256(mask, 1))));
  }
  if constexpr (kBytes == 4) return uint32_t(_mm256_movemask_ps(__m256(mask)));
  if constexpr (kBytes == 8) return uint32_t(_mm256_movemask_pd(__m256d(mask)));
#elif defined(__x86_64__)
  const __m128i mask = __m128i(a > b);
  if constexpr (kBytes == 1) return uint32_t(_mm_movemask_epi8(mask));
  if constexpr (kBytes == 2) return uint32_t(_mm_movemask_epi8(_mm_packs_epi16(mask, __m128i{})));
  if constexpr (kBytes == 4) return uint32_t(_mm_movemask_ps(__m128(mask)));
  if constexpr (kBytes == 8) return uint32_t(_mm_movemask_pd(__m128d(mask)));
#else
  // Each lane keeps the bit of its position; a multiplication sums the lanes of each half.
  constexpr int kHalf = kLanesOf<V> / 2, kLaneBits = 8 * kBytes;
  constexpr uint64_t kOnes = ~uint64_t{0} / (~uint64_t{0} >> (64 - kLaneBits));
  const V weights = (V{} + 1) << (Iota<LaneOf<V>>() & (kHalf - 1));
  const auto sums = Vec<uint64_t>(V(a > b) & weights);
  return sums[0] * kOnes >> (64 - kLaneBits) | sums[1] * kOnes >> (64 - kLaneBits) << kHalf;
#endif
}

// Bit i is set where lane i is not zero.
template <typename V>
NUMR_INLINE uint64_t NonzeroBits(V v) {
  constexpr LaneOf<V> kLeast = std::numeric_limits<LaneOf<V>>::min();
  return GreaterBits(v ^ kLeast, V{} + kLeast);
}

// The lowest `count` bits, for count in [1, 64].
constexpr uint64_t LowBits(int64_t count) { return ~uint64_t{0} >> (64 - count); }

// Row m lists the positions of the set bits of m.
alignas(32) inline constexpr auto kSetBitPositions = [] {
  std::array<std::array<int32_t, 8>, 256> table{};
  for (int bits = 0; bits < 256; ++bits) {
    for (int bit = 0, count = 0; bit < 8; ++bit) {
      if (bits >> bit & 1) table[bits][count++] = bit;
    }
  }
  return table;
}();

// Writes the 32- or 64-bit lanes of v whose bit is set, and returns the end of them. It may
// overwrite a whole vector. (Compressing straight to memory is very slow on Zen 4.)
template <typename V>
NUMR_INLINE LaneOf<V>* Compress(V v, uint64_t bits, LaneOf<V>* out) {
#if defined(__AVX512F__)
  if constexpr (sizeof(LaneOf<V>) == 4) {
    Store(out, V(_mm512_mask_compress_epi32(__m512i(v), bits, __m512i(v))));
  } else {
    Store(out, V(_mm512_mask_compress_epi64(__m512i(v), bits, __m512i(v))));
  }
  return out + std::popcount(bits);
#elif defined(__AVX2__)
  // A 64-bit lane is two 32-bit lanes: this constant holds each 4-bit mask with its bits doubled.
  constexpr uint8_t kDoubled[] = {0x00, 0x03, 0x0c, 0x0f, 0x30, 0x33, 0x3c, 0x3f,
                                  0xc0, 0xc3, 0xcc, 0xcf, 0xf0, 0xf3, 0xfc, 0xff};
  const auto& sources = kSetBitPositions[sizeof(LaneOf<V>) == 4 ? bits : kDoubled[bits]];
  Store(out, V(_mm256_permutevar8x32_epi32(__m256i(v), __m256i(Load(sources.data())))));
  return out + std::popcount(bits);
#else
  Unroll<kLanesOf<V>>([&](auto lane) {
    *out = v[int{lane}];
    out += bits >> lane & 1;
  });
  return out;
#endif
}

// Writes first + i for each set bit i among the low kBits, and returns the end of what it wrote.
// It may overwrite kPositionSlack entries more.
inline constexpr int kPositionSlack = 16;

template <int kBits>
NUMR_INLINE int32_t* AppendSetBits(uint64_t bits, int32_t first, int32_t* out) {
  if constexpr (kLanes<int32_t> == 16) {
    Unroll<(kBits + 15) / 16>([&](auto i) {
      out = Compress(Iota<int32_t>() + first + 16 * i, bits >> (16 * i) & 0xffff, out);
    });
  } else {
    Unroll<(kBits + 7) / 8>([&](auto i) {
      const uint8_t byte = bits >> (8 * i);
      Store(out, Load<int32_t, 8>(kSetBitPositions[byte].data()) + first + 8 * i);
      out += std::popcount(byte);
    });
  }
  return out;
}

// For loads and stores of adjacent lanes, which do not touch the memory of the others.
#if defined(__AVX512F__)
template <typename T>
using LaneMask = std::conditional_t<sizeof(T) == 2, __mmask32,
                                    std::conditional_t<sizeof(T) == 4, __mmask16, __mmask8>>;
#else
template <typename T>
using LaneMask = Vec<IntegerOf<T>>;
#endif

// The lanes in [begin, end), which may reach past the vector.
template <typename T>
NUMR_INLINE LaneMask<T> LanesBetween(int64_t begin, int64_t end) {
  const auto below = [](int64_t bound) -> LaneMask<T> {
    const IntegerOf<T> count = std::clamp<int64_t>(bound, 0, kLanes<T>);
#if defined(__AVX512F__)
    return (uint64_t{1} << count) - 1;
#else
    return Iota<IntegerOf<T>>() < count;
#endif
  };
  return below(end) & ~below(begin);
}

// The other lanes are zero.
template <typename T>
NUMR_INLINE Vec<T> LoadWhere(LaneMask<T> mask, const T* from) {
#if defined(__AVX512F__)
  if constexpr (sizeof(T) == 2) return Vec<T>(_mm512_maskz_loadu_epi16(mask, from));
  if constexpr (sizeof(T) == 4) return _mm512_maskz_loadu_ps(mask, from);
  if constexpr (sizeof(T) == 8) return _mm512_maskz_loadu_pd(mask, from);
#elif defined(__AVX2__)
  if constexpr (sizeof(T) == 4) return _mm256_maskload_ps(from, __m256i(mask));
  if constexpr (sizeof(T) == 8) return _mm256_maskload_pd(from, __m256i(mask));
#else
  if (mask[0] & mask[kLanes<T> - 1]) [[likely]]
    return Load(from);
  Vec<T> v{};
  for (int i = 0; i < kLanes<T>; ++i) v[i] = mask[i] ? from[i] : 0;
  return v;
#endif
}

template <typename T>
NUMR_INLINE void StoreWhere(LaneMask<T> mask, T* to, Vec<T> v) {
#if defined(__AVX512F__)
  if constexpr (sizeof(T) == 2) _mm512_mask_storeu_epi16(to, mask, __m512i(v));
  if constexpr (sizeof(T) == 4) _mm512_mask_storeu_ps(to, mask, v);
  if constexpr (sizeof(T) == 8) _mm512_mask_storeu_pd(to, mask, v);
#else
  // AVX2's own masked store is slow on AMD's processors.
  if (mask[0] & mask[kLanes<T> - 1]) [[likely]]
    return Store(to, v);
  for (int i = 0; i < kLanes<T>; ++i) {
    if (mask[i]) to[i] = v[i];
  }
#endif
}

inline constexpr int kPieceBytes = 16;
inline constexpr int kPieces = kVectorBytes / kPieceBytes;
template <typename T>
inline constexpr int kPieceLanes = kPieceBytes / sizeof(T);

// Lane i of the result is lane order[i]: of v if lanes have 32 bits, and of i's own piece of v if
// they are bytes.
template <typename V>
NUMR_INLINE V Permute(V v, V order) {
  [[maybe_unused]] constexpr bool kBytes = sizeof(LaneOf<V>) == 1;
#if defined(__AVX512F__)
  return V(kBytes ? _mm512_shuffle_epi8(__m512i(v), __m512i(order))
                  : _mm512_maskz_permutexvar_epi32(-1, __m512i(order), __m512i(v)));
#elif defined(__AVX2__)
  return V(kBytes ? _mm256_shuffle_epi8(__m256i(v), __m256i(order))
                  : _mm256_permutevar8x32_epi32(__m256i(v), __m256i(order)));
#else
  V result;
  for (int i = 0; i < kLanesOf<V>; ++i) result[i] = v[order[i]];
  return result;
#endif
}

// A vector whose 16-byte piece p comes from `from + p * stride`.
template <typename T>
NUMR_INLINE Vec<T> LoadPieces(const T* from, [[maybe_unused]] int64_t stride) {
#if defined(__AVX2__)
  const auto piece = [&](int p) { return __m128i(Load<T, kPieceLanes<T>>(from + p * stride)); };
#if defined(__AVX512F__)
  __m512i v = _mm512_inserti32x4(_mm512_castsi128_si512(piece(0)), piece(1), 1);
  return Vec<T>(_mm512_inserti32x4(_mm512_inserti32x4(v, piece(2), 2), piece(3), 3));
#else
  return Vec<T>(_mm256_inserti128_si256(_mm256_castsi128_si256(piece(0)), piece(1), 1));
#endif
#else
  return Load(from);
#endif
}

// A vector with the 16 bytes at `from` in each piece.
template <typename T>
NUMR_INLINE Vec<T> SplatPiece(const T* from) {
#if defined(__AVX512F__)
  return Vec<T>(_mm512_maskz_broadcast_f32x4(-1, __m128(Load<T, kPieceLanes<T>>(from))));
#elif defined(__AVX2__)
  return Vec<T>(_mm256_broadcast_ps(reinterpret_cast<const __m128*>(from)));
#else
  return Load(from);
#endif
}

template <int kPiece, typename V>
NUMR_INLINE void StorePiece(LaneOf<V>* to, V v) {
  constexpr int kCount = kPieceLanes<LaneOf<V>>;
  [&]<int... I>(std::integer_sequence<int, I...>) NUMR_INLINE_LAMBDA {
    Store(to, __builtin_shufflevector(v, v, (kPiece * kCount + I)...));
  }(std::make_integer_sequence<int, kCount>{});
}

}  // namespace numr
