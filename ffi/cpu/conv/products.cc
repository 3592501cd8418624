// A tile of rows by vectors is accumulated in registers. Each call takes the tile shape that wastes
// least on its own counts, and then does the same for the rows and vectors left over.
#include "cpu/conv/products.h"

#include <algorithm>
#include <array>

#include "common/shapes.h"
#include "cpu/simd.h"

namespace numr {
namespace {

// Longer sums are made in pieces, so that their rounding error does not grow with them.
constexpr size_t kLongestChain = 1024;

struct Shape {
  int rows, vectors;
  bool elementwise;

  // A step is bound by the multiply-adds, their latency or the loads; these also take issue slots.
  // Loads of b cost more: they are often unaligned, or come from the L2 cache.
  constexpr int64_t Cost(int64_t all_rows, int64_t all_vectors) const {
    const int loads = vectors + rows * (elementwise ? vectors : 1);
    return CeilDiv(all_rows, rows) * CeilDiv(all_vectors, vectors) *
           (4 * std::max({rows * vectors, loads, 10}) + loads + 3 * vectors / 2);
  }
};

// The accumulators and operands fill the vector registers; the pointers, the general ones.
constexpr std::array kShapes = {
#if defined(__AVX512F__) || defined(__aarch64__)
    Shape{6, 4, false}, Shape{8, 2, false}, Shape{4, 5, false},
#else
    Shape{6, 2, false},
#endif
    Shape{4, 3, false}, Shape{2, 5, false}, Shape{8, 1, false}, Shape{1, 8, false},
    Shape{10, 1, true}, Shape{9, 1, true},  Shape{8, 1, true},  Shape{4, 1, true},
};

// Rows and vectors past the end repeat the last one.
template <typename T, Shape kShape>
NUMR_INLINE void RunTile(const Products<T>& p, int64_t first_row, int64_t first_vector) {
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
  static_assert(!kShape.elementwise || kVectors == 1);
  const T* const a_base = kShape.elementwise ? p.a + p.a_vectors[first_vector] : p.a;
  Unroll<kRows>([&](auto r) NUMR_INLINE_LAMBDA { a[r] = a_base + p.a_rows[row(r)]; });
  Unroll<kVectors>([&](auto v) NUMR_INLINE_LAMBDA { b[v] = p.b + p.b_vectors[vector(v)]; });

  V sums[kRows][kVectors], earlier[kRows][kVectors];
  for (const Step *step = p.steps.data(), *const last = step + p.steps.size();;) {
    const bool is_first = step == p.steps.data();
    const Step* const end = step + std::min<size_t>(last - step, kLongestChain);
    for_tile([&](int r, int v) NUMR_INLINE_LAMBDA { sums[r][v] = V{}; });
    for (; step != end; ++step) {
      const auto [a_at, b_at] = *step;
      const auto a_value = [&, a_at = a_at](int r) NUMR_INLINE_LAMBDA {
        return kShape.elementwise ? Load(a[r] + a_at) : Splat(a[r][a_at]);
      };
      const auto b_value = [&, b_at = b_at](int v) NUMR_INLINE_LAMBDA { return Load(b[v] + b_at); };
      // The shorter side is held in registers while the longer one passes by.
      if constexpr (kVectors <= kRows) {
        V held[kVectors];
        Unroll<kVectors>([&](auto v) NUMR_INLINE_LAMBDA { held[v] = b_value(v); });
        Unroll<kRows>([&](auto r) NUMR_INLINE_LAMBDA {
          const V passing = a_value(r);
          Unroll<kVectors>([&](auto v) NUMR_INLINE_LAMBDA { sums[r][v] += passing * held[v]; });
        });
      } else {
        V held[kRows];
        Unroll<kRows>([&](auto r) NUMR_INLINE_LAMBDA { held[r] = a_value(r); });
        Unroll<kVectors>([&](auto v) NUMR_INLINE_LAMBDA {
          const V passing = b_value(v);
          Unroll<kRows>([&](auto r) NUMR_INLINE_LAMBDA { sums[r][v] += passing * held[r]; });
        });
      }
    }
    if (!is_first) [[unlikely]]
      for_tile([&](int r, int v) NUMR_INLINE_LAMBDA { sums[r][v] += earlier[r][v]; });
    if (step == last) [[likely]]
      break;
    for_tile([&](int r, int v) NUMR_INLINE_LAMBDA { earlier[r][v] = sums[r][v]; });
    asm("" : "+m"(earlier));  // keeps it out of the registers
  }

  T* c[kRows];
  int64_t c_at[kVectors];
  Unroll<kRows>([&](auto r) NUMR_INLINE_LAMBDA { c[r] = p.c + p.c_rows[row(r)]; });
  Unroll<kVectors>([&](auto v) NUMR_INLINE_LAMBDA { c_at[v] = p.c_vectors[vector(v)]; });
  if (p.start == p.kAccumulate) {
    for_tile([&](int r, int v) NUMR_INLINE_LAMBDA { sums[r][v] += Load(c[r] + c_at[v]); });
  } else if (p.start == p.kBiasPerRow) {
    for_tile([&](int r, int v) NUMR_INLINE_LAMBDA { sums[r][v] += p.bias[row(r)]; });
  } else if (p.start == p.kBiasPerVector) {
    for_tile([&](int r, int v) NUMR_INLINE_LAMBDA { sums[r][v] += Load(p.bias + c_at[v]); });
  }
  for_tile([&](int r, int v) NUMR_INLINE_LAMBDA { Store(c[r] + c_at[v], sums[r][v]); });
}

template <typename T, Shape kShape>
[[gnu::noinline]] void RunTiles(const Products<T> p) {
  // An elementwise product walks along its operands. Any other keeps a panel of b in the cache.
  const int64_t outer = kShape.elementwise ? p.rows : p.vectors,
                inner = kShape.elementwise ? p.vectors : p.rows;
  for (int64_t i = 0; i < outer; i += kShape.elementwise ? kShape.rows : kShape.vectors) {
    for (int64_t j = 0; j < inner; j += kShape.elementwise ? kShape.vectors : kShape.rows) {
      RunTile<T, kShape>(p, kShape.elementwise ? i : j, kShape.elementwise ? j : i);
    }
  }
}

template <typename T>
Products<T> WithoutFirst(Products<T> p, int64_t rows, int64_t vectors) {
  p.rows -= rows, p.a_rows += rows, p.c_rows += rows;
  p.vectors -= vectors, p.b_vectors += vectors, p.c_vectors += vectors;
  if (p.a_vectors) p.a_vectors += vectors;
  if (p.start == p.kBiasPerRow) p.bias += rows;
  return p;
}

}  // namespace

template <typename T>
void Products<T>::Run() const {
  if (rows == 0 || vectors == 0) return;
  int64_t least_cost = INT64_MAX;
  Shape shape{};
  void (*run)(Products) = nullptr;
  Unroll<kShapes.size()>([&](auto i) NUMR_INLINE_LAMBDA {
    constexpr Shape kShape = kShapes[i];
    const int64_t cost = kShape.Cost(rows, vectors);
    if (kShape.elementwise == (a_vectors != nullptr) && cost < least_cost) {
      least_cost = cost, shape = kShape, run = RunTiles<T, kShape>;
    }
  });
  // A remainder of over half a tile is not worth another call.
  const auto taken = [](int64_t count, int size) {
    const int64_t left = count % size;
    return count > size && 2 * left <= size ? count - left : count;
  };
  Products main = *this;
  main.vectors = taken(vectors, shape.vectors);
  main.rows = taken(rows, shape.rows);
  run(main);
  const int64_t done_rows = std::exchange(main.rows, rows);
  WithoutFirst(main, done_rows, 0).Run();
  WithoutFirst(*this, 0, main.vectors).Run();
}

template struct Products<float>;
template struct Products<double>;

}  // namespace numr
