// The SIMD layer: the compiler's vector extensions at the width of the instruction set being
// compiled. The few operations that they lack are in simd_intrinsics.h.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#define NUMR_INLINE [[gnu::always_inline]] inline
#define NUMR_INLINE_LAMBDA __attribute__((always_inline))

namespace numr {

#if defined(__AVX512F__)
inline constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
inline constexpr int kVectorBytes = 32;
#else
inline constexpr int kVectorBytes = 16;
#endif

template <typename T>
inline constexpr int kLanes = kVectorBytes / sizeof(T);

template <typename T, int N>
struct VectorType {
  typedef T type __attribute__((vector_size(N * sizeof(T))));
};
template <typename T, int N = kLanes<T>>
using Vec = typename VectorType<T, N>::type;

template <typename V>
using LaneOf = std::remove_cvref_t<decltype(std::declval<V>()[0])>;
template <typename V>
inline constexpr int kLanesOf = sizeof(V) / sizeof(LaneOf<V>);

// The lanes that comparing two vectors of floats gives.
template <typename T>
using IntegerOf = std::conditional_t<sizeof(T) == 4, int32_t, int64_t>;

// Calls body(i) for i in [0, N), with i a compile-time constant, so that arrays stay in registers.
template <int N, typename Body>
NUMR_INLINE void Unroll(Body&& body) {
  [&]<int... I>(std::integer_sequence<int, I...>) NUMR_INLINE_LAMBDA {
    (body(std::integral_constant<int, I>{}), ...);
  }(std::make_integer_sequence<int, N>{});
}

template <typename T, int N = kLanes<T>>
NUMR_INLINE Vec<T, N> Load(const T* from) {
  Vec<T, N> v;
  std::memcpy(&v, from, sizeof(v));
  return v;
}

template <typename V>
NUMR_INLINE void Store(LaneOf<V>* to, V v) {
  std::memcpy(to, &v, sizeof(v));
}

template <typename T>
NUMR_INLINE Vec<T> Splat(T value) {
  return value - Vec<T>{};  // unlike adding zero, this changes no float
}

template <typename T>
NUMR_INLINE Vec<T> Iota() {
  return []<int... I>(std::integer_sequence<int, I...>) {
    return Vec<T>{T(I)...};
  }(std::make_integer_sequence<int, kLanes<T>>{});
}

// Compilers make one instruction of this, but not of __builtin_convertvector.
template <typename T, typename V>
NUMR_INLINE Vec<T> Widen(V narrow) {
  return [&]<int... I>(std::integer_sequence<int, I...>) NUMR_INLINE_LAMBDA {
    return Vec<T>{T(narrow[I])...};
  }(std::make_integer_sequence<int, kLanes<T>>{});
}

template <typename V>
NUMR_INLINE V Min(V a, V b) {
  return a < b ? a : b;
}

template <typename V>
NUMR_INLINE V Max(V a, V b) {
  return a > b ? a : b;
}

// Lane i of the result is lane kSource(i) of the concatenation of a and b.
template <auto kSource, typename V>
NUMR_INLINE V Shuffle(V a, V b) {
  return [&]<int... I>(std::integer_sequence<int, I...>) NUMR_INLINE_LAMBDA {
    return __builtin_shufflevector(a, b, std::integral_constant<int, kSource(I)>::value...);
  }(std::make_integer_sequence<int, kLanesOf<V>>{});
}

// The lanes of v moved up by kCount, with the top lanes of `before` entering at the bottom.
template <int kCount, typename V>
NUMR_INLINE V ShiftIn(V before, V v) {
  return Shuffle<[](int i) { return i + kLanesOf<V> - kCount; }>(before, v);
}

// Lane i becomes the combination of lanes 0 to i. Zero must be neutral.
template <typename V, typename Combine, int kStep = 1>
NUMR_INLINE V Scan(V v, Combine combine) {
  if constexpr (kStep == kLanesOf<V>) {
    return v;
  } else {
    return Scan<V, Combine, 2 * kStep>(combine(v, ShiftIn<kStep>(V{}, v)), combine);
  }
}

template <typename V>
NUMR_INLINE V SplatLast(V v) {
  return Shuffle<[](int) { return kLanesOf<V> - 1; }>(v, v);
}

// Folds all lanes with an associative and commutative `combine` of two vectors.
template <typename V, typename Combine, int kStep = kLanesOf<V> / 2>
NUMR_INLINE LaneOf<V> Reduce(V v, Combine combine) {
  if constexpr (kStep == 0) {
    return v[0];
  } else {
    const V partner = Shuffle<[](int i) { return i ^ kStep; }>(v, v);
    return Reduce<V, Combine, kStep / 2>(combine(v, partner), combine);
  }
}

template <typename V>
NUMR_INLINE LaneOf<V> ReduceMin(V v) {
  return Reduce(v, [](V a, V b) { return Min(a, b); });
}

template <typename V>
NUMR_INLINE LaneOf<V> ReduceMax(V v) {
  return Reduce(v, [](V a, V b) { return Max(a, b); });
}

// Calls visit(vector) so that it sees each of the `count` > 0 elements at least once, and nothing
// else. That suits idempotent reductions, and needs no scalar copy of them for the tail.
template <typename T, typename Visit>
NUMR_INLINE void VisitAtLeastOnce(const T* data, int64_t count, Visit&& visit) {
  T padded[kLanes<T>];
  if (count < kLanes<T>) {
    for (int i = 0; i < kLanes<T>; ++i) padded[i] = data[i < count ? i : 0];
    data = padded;
    count = kLanes<T>;
  }
  for (int64_t i = 0; i + kLanes<T> < count; i += kLanes<T>) visit(Load(data + i));
  visit(Load(data + count - kLanes<T>));
}

}  // namespace numr
