// A tile of rows by vectors is accumulated in registers. Each call takes the tile shape that wastes
// least on its own counts, and then does the same for the rows and vectors left over.
#include "cpu/products.h"

#include <algorithm>
#include <iterator>

#include "common/shapes.h"
#include "cpu/simd_intrinsics.h"

namespace numr {
namespace {

// Steps are taken in stretches. A stretch's vectors of b stay in the L1 cache while a block of rows
// passes over them, and the rounding error of a long sum does not grow with its whole length.
constexpr int64_t kStretchBytes = 12 << 10;
constexpr int64_t kBlockRows = 96;  // their partial sums share that cache

// How much of a count a tile size takes. A remainder of over half a tile is not worth another call.
constexpr int64_t Taken(int64_t count, int size) {
  const int64_t left = count % size;
  return count > size && 2 * left <= size ? count - left : count;
}

// In quarters. A remainder that is left to a narrower shape counts as three.
constexpr int64_t Tiles(int64_t count, int size) {
  return 4 * CeilDiv(count, size) - (Taken(count, size) < count);
}

struct Shape {
  int rows, vectors;
  Factor factor = Factor::kScalar;

  // A step is bound by the multiply-adds, their latency or the loads; these also take issue slots.
  // Loads of b cost more: they are often unaligned, or come from the L2 cache.
  constexpr int64_t Cost(int64_t all_rows, int64_t all_vectors) const {
    const int loads = vectors + rows;
    return Tiles(all_rows, rows) * Tiles(all_vectors, vectors) *
           (4 * std::max({rows * vectors, loads, 10}) + 2 * loads + 3 * vectors / 2);
  }
};

// The accumulators and operands fill the vector registers; the pointers, the general ones.
using enum Factor;
constexpr Shape kShapes[] = {
#if defined(__AVX512F__) || defined(__aarch64__)
    {6, 4},          {8, 2},          {4, 5},
#else
    {6, 2},
#endif
    {4, 3},          {2, 5},          {8, 1},          {1, 8},
#if defined(__AVX512F__)
    {6, 4, kPair},   {8, 3, kPair},   {8, 2, kPair},   {10, 1, kPair},
    {6, 4, kPiece},  {8, 3, kPiece},  {5, 5, kPiece},  {8, 2, kPiece},
#else
    {6, 2, kPiece},  {4, 3, kPiece},
#endif
    {8, 1, kPiece},  {4, 3, kVector}, {6, 2, kVector}, {10, 1, kVector},
    {9, 1, kVector}, {8, 1, kVector}, {4, 1, kVector},
};

template <Factor kFactor, typename V>
NUMR_INLINE void MultiplyAdd(V& sum, V a, V b) {
  if constexpr (kFactor == kPair) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));  // which the module may not assume
  } else {
    sum += a * b;
  }
}

// The vector of c that a vector of sums gives.
template <Factor kFactor, typename V>
NUMR_INLINE auto Condense(V v) {
  if constexpr (kFactor == kPiece) {
    constexpr int kWidth = kPieceLanes<LaneOf<V>>;
    v += Shuffle<[](int i) { return i ^ 1; }>(v, v);
    if constexpr (kWidth == 4) v += Shuffle<[](int i) { return i ^ 2; }>(v, v);
    return [&]<int... I>(std::integer_sequence<int, I...>) NUMR_INLINE_LAMBDA {
      return __builtin_shufflevector(v, v, (I * kWidth)...);
    }(std::make_integer_sequence<int, kPieces>{});
  } else {
    return v;
  }
}

// Rows and vectors past the end repeat the last one. `earlier` holds the sums between stretches.
template <typename T, Shape kShape>
NUMR_INLINE void RunTile(const Products<T>& p, int64_t first_row, int64_t first_vector,
                         std::span<const Step> stretch, Vec<T>* earlier) {
  using V = Vec<T>;
  constexpr int kRows = kShape.rows, kVectors = kShape.vectors;
  const auto row = [&](int r) NUMR_INLINE_LAMBDA {
    return r ? std::min(first_row + r, p.rows - 1) : first_row;
  };
  const auto vector = [&](int v) NUMR_INLINE_LAMBDA {
    return v ? std::min(first_vector + v, p.vectors - 1) : first_vector;
  };
  const auto for_tile = [](auto body) NUMR_INLINE_LAMBDA {
    Unroll<kRows * kVectors>([&](auto i) NUMR_INLINE_LAMBDA { body(i / kVectors, i % kVectors); });
  };
  const T *a[kRows], *b[kVectors];
  Unroll<kRows>([&](auto r) NUMR_INLINE_LAMBDA { a[r] = p.a + p.a_rows[row(r)]; });
  Unroll<kVectors>([&](auto v) NUMR_INLINE_LAMBDA { b[v] = p.b + p.b_vectors[vector(v)]; });

  V sums[kRows][kVectors];
  for_tile([&](int r, int v) NUMR_INLINE_LAMBDA { sums[r][v] = V{}; });
  const bool is_last = stretch.end() == p.steps.end();
  if (is_last && p.start == p.kSubtract) {  // c is then a large matrix
    for_tile([&](int r, int v) NUMR_INLINE_LAMBDA {
      __builtin_prefetch(p.c + p.c_rows[row(r)] + p.c_vectors[vector(v)]);
    });
  }
  for (const auto [a_at, b_at] : stretch) {
    const auto a_value = [&, a_at = a_at](int r) NUMR_INLINE_LAMBDA {
      const T* const at = a[r] + a_at;
      return kShape.factor == kVector  ? Load(at)
             : kShape.factor == kPiece ? SplatPiece(at)
                                       : Splat(*at);
    };
    const auto b_value = [&, b_at = b_at](int v) NUMR_INLINE_LAMBDA { return Load(b[v] + b_at); };
    // The shorter side is held in registers while the longer one passes by.
    if constexpr (kVectors <= kRows) {
      V held[kVectors];
      Unroll<kVectors>([&](auto v) NUMR_INLINE_LAMBDA { held[v] = b_value(v); });
      Unroll<kRows>([&](auto r) NUMR_INLINE_LAMBDA {
        const V passing = a_value(r);
        Unroll<kVectors>([&](auto v) NUMR_INLINE_LAMBDA {
          MultiplyAdd<kShape.factor>(sums[r][v], passing, held[v]);
        });
      });
    } else {
      V held[kRows];
      Unroll<kRows>([&](auto r) NUMR_INLINE_LAMBDA { held[r] = a_value(r); });
      Unroll<kVectors>([&](auto v) NUMR_INLINE_LAMBDA {
        const V passing = b_value(v);
        Unroll<kRows>([&](auto r) NUMR_INLINE_LAMBDA {
          MultiplyAdd<kShape.factor>(sums[r][v], passing, held[r]);
        });
      });
    }
  }
  if (stretch.begin() != p.steps.begin())
    for_tile([&](int r, int v) NUMR_INLINE_LAMBDA { sums[r][v] += earlier[r * kVectors + v]; });
  if (!is_last)
    return for_tile([&](int r, int v)
                        NUMR_INLINE_LAMBDA { earlier[r * kVectors + v] = sums[r][v]; });

  T* c[kRows];
  int64_t c_at[kVectors];
  Unroll<kRows>([&](auto r) NUMR_INLINE_LAMBDA { c[r] = p.c + p.c_rows[row(r)]; });
  Unroll<kVectors>([&](auto v) NUMR_INLINE_LAMBDA { c_at[v] = p.c_vectors[vector(v)]; });
  using Result = decltype(Condense<kShape.factor>(V{}));
  Result results[kRows][kVectors];
  const auto load = [](const T* at) NUMR_INLINE_LAMBDA { return Load<T, kLanesOf<Result>>(at); };
  for_tile([&](int r, int v)
               NUMR_INLINE_LAMBDA { results[r][v] = Condense<kShape.factor>(sums[r][v]); });
  if (p.start == p.kAccumulate) {
    for_tile([&](int r, int v) NUMR_INLINE_LAMBDA { results[r][v] += load(c[r] + c_at[v]); });
  } else if (p.start == p.kSubtract) {
    for_tile([&](int r, int v)
                 NUMR_INLINE_LAMBDA { results[r][v] = load(c[r] + c_at[v]) - results[r][v]; });
  } else if (p.start == p.kBiasPerRow) {
    for_tile([&](int r, int v) NUMR_INLINE_LAMBDA { results[r][v] += p.bias[row(r)]; });
  } else if (p.start == p.kBiasPerVector) {
    for_tile([&](int r, int v) NUMR_INLINE_LAMBDA { results[r][v] += load(p.bias + c_at[v]); });
  }
  for_tile([&](int r, int v) NUMR_INLINE_LAMBDA { Store(c[r] + c_at[v], results[r][v]); });
}

template <typename T, Shape kShape>
[[gnu::noinline]] void RunTiles(const Products<T> p) {
  constexpr bool kElementwise = kShape.factor == kVector;
  const int64_t steps = p.steps.size();
  const int64_t most = kStretchBytes / (kVectorBytes * (kElementwise ? 1 : kShape.vectors));
  const int64_t length = steps <= most ? steps : CeilDiv(steps, CeilDiv(steps, most));
  // Rows of vectors would flush the cache, so there one tile of rows stays while b passes by.
  constexpr int64_t kBlock = kElementwise ? kShape.rows : RoundUp(kBlockRows, kShape.rows);
  Vec<T> earlier[kBlock * kShape.vectors];
  asm("" : "=m"(earlier));  // keeps it out of the registers
  for (int64_t top = 0; top < p.rows; top += kBlock) {
    const int64_t rows = std::min(kBlock, p.rows - top);
    for (int64_t vector = 0; vector < p.vectors; vector += kShape.vectors) {
      for (int64_t step = 0; step < steps; step += length) {
        const auto stretch = p.steps.subspan(step, std::min(length, steps - step));
        for (int64_t row = 0; row < rows; row += kShape.rows)
          RunTile<T, kShape>(p, top + row, vector, stretch, earlier + row * kShape.vectors);
      }
    }
  }
}

template <typename T>
Products<T> WithoutFirst(Products<T> p, int64_t rows, int64_t vectors) {
  p.rows -= rows, p.a_rows += rows, p.c_rows += rows;
  p.vectors -= vectors, p.b_vectors += vectors, p.c_vectors += vectors;
  if (p.start == p.kBiasPerRow) p.bias += rows;
  return p;
}

}  // namespace

bool MultipliesPairs() {
#if defined(__AVX512F__)
  // It has been timed on AMD's processors only.
  return __builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd");
#else
  return false;
#endif
}

template <typename T>
void Products<T>::Run() const {
  if (rows == 0 || vectors == 0) return;
  int64_t least_cost = INT64_MAX;
  Shape shape{};
  void (*run)(Products) = nullptr;
  Unroll<std::size(kShapes)>([&](auto i) NUMR_INLINE_LAMBDA {
    constexpr Shape kShape = kShapes[i];
    const int64_t cost = kShape.Cost(rows, vectors);
    if constexpr (kShape.factor != kPair || std::is_same_v<T, float>) {
      if (kShape.factor == factor && cost < least_cost) {
        least_cost = cost, shape = kShape, run = RunTiles<T, kShape>;
      }
    }
  });
  Products main = *this;
  main.vectors = Taken(vectors, shape.vectors);
  main.rows = Taken(rows, shape.rows);
  run(main);
  const int64_t done_rows = std::exchange(main.rows, rows);
  WithoutFirst(main, done_rows, 0).Run();
  WithoutFirst(*this, 0, main.vectors).Run();
}

template struct Products<float>;
template struct Products<double>;

}  // namespace numr
