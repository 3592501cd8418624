// Each is halved until the pieces are narrow, which turns nearly all the work into matrix products.
// Pieces start at whole cache lines, so a product's last vector ends in its own piece or in the
// padding.
//
// For threads, a factorisation advances by panels, and the update of the rest is divided. In LU the
// task that updates the next panel also factors it, while the others are still updating.
#include "cpu/solve/blocked.h"

#include "cpu/products.h"
#include "cpu/simd_intrinsics.h"
#include "cpu/transpose.h"

namespace numr {
namespace {

// The products that are handed on at a time: blocks of a and b that stay in the L2 cache.
constexpr int64_t kBlockRows = 96, kBlockDepth = 128, kBlockVectors = 1536 / kVectorBytes;
// Packing b pays if so many rows use it, and if its rows lie so many bytes apart.
constexpr int64_t kLeastRowsToPack = 48;
constexpr size_t kLeastStrideToPack = 2048;
// Triangles up to this size are left to elimination.h.
constexpr int64_t kLeafRows = 64, kCholeskyLeaf = 16;
// In cache lines: a task's columns are a multiple of this, which suits the products' tiles.
constexpr int64_t kTaskLines = 3;

// Wider panels make better products, and leave more to one thread.
constexpr int64_t PanelWidth(int64_t n) { return n >= 384 ? 96 : n > 96 ? 48 : kCholeskyLeaf; }

// c -= a b, where rows of b and of c lie `stride` apart.
template <typename T>
void SubtractProduct(Matrix<const T> a, const T* b, T* c, int64_t stride, int64_t rows,
                     int64_t depth, int64_t columns) {
  const int64_t vectors = CeilDiv(columns, kLanes<T>), most_rows = std::min(rows, kBlockRows);
  const int64_t most_depth = std::min(depth, kBlockDepth);
  // Read in place, a transposed `a` would take a new cache line at every step, and b a new page.
  const bool packs_a = a.column_stride != 1;
  const bool packs_b = rows >= kLeastRowsToPack && stride * sizeof(T) >= kLeastStrideToPack;
  const int64_t most_vectors = std::min(vectors, kBlockVectors);
  const int64_t panel = PaddedStride<T>(most_depth * kLanes<T>);
  Scratch<T> a_storage, b_storage;
  T* const a_copy = packs_a ? a_storage.Reserve(most_rows * most_depth) : nullptr;
  T* const b_copy = packs_b ? b_storage.Reserve(most_vectors * panel) : nullptr;
  int64_t a_rows[kBlockRows], c_rows[kBlockRows], b_vectors[kBlockVectors],
      c_vectors[kBlockVectors];
  Step steps[kBlockDepth];
  for (int64_t i = 0; i < most_rows; ++i)
    a_rows[i] = i * (packs_a ? most_depth : a.row_stride), c_rows[i] = i * stride;
  for (int64_t k = 0; k < most_depth; ++k) steps[k] = {k, k * (packs_b ? kLanes<T> : stride)};
  for (int64_t v = 0; v < most_vectors; ++v)
    b_vectors[v] = v * (packs_b ? panel : kLanes<T>), c_vectors[v] = v * kLanes<T>;

  for (int64_t k = 0; k < depth; k += kBlockDepth) {
    const int64_t count = std::min(kBlockDepth, depth - k);
    for (int64_t v = 0; v < vectors; v += kBlockVectors) {
      const int64_t width = std::min(kBlockVectors, vectors - v);
      const T* const block = b + k * stride + v * kLanes<T>;
      for (int64_t row = 0; packs_b && row < count; ++row) {
        for (int64_t j = 0; j < width; ++j)
          Store(b_copy + j * panel + row * kLanes<T>, Load(block + row * stride + j * kLanes<T>));
      }
      for (int64_t i = 0; i < rows; i += kBlockRows) {
        const int64_t height = std::min(kBlockRows, rows - i);
        if (packs_a) {
          TransposeMatrix(Input::Of(&a(i, k)), a.column_stride, count, height, Output::Of(a_copy),
                          most_depth);
        }
        Products<T>{packs_a ? a_copy : &a(i, k),
                    packs_b ? b_copy : block,
                    c + i * stride + v * kLanes<T>,
                    std::span(steps, count),
                    height,
                    width,
                    a_rows,
                    c_rows,
                    b_vectors,
                    c_vectors,
                    Factor::kScalar,
                    Products<T>::kSubtract}
            .Run();
      }
    }
  }
}

template <typename T>
class Lu {
 public:
  Lu(T* a, int64_t rows, int64_t columns, int32_t* pivots)
      : a_{a, PaddedStride<T>(columns)},
        rows_(rows),
        columns_(columns),
        steps_(std::min(rows, columns)),
        pivots_(pivots) {}

  void Run(Workers workers) {
    const int64_t panel = workers.count() == 1 ? columns_ : PanelWidth(steps_);
    Factor(0, std::min(panel, columns_));
    for (int64_t first = 0; first < steps_; first += panel) {
      const int64_t end = std::min(first + panel, columns_), next = std::min(end + panel, columns_);
      constexpr int64_t kUnit = kTaskLines * kLine<T>;
      const int64_t units = CeilDiv(columns_ - next, kUnit);
      const Workers team = workers.For((rows_ - first) * (columns_ - end) * panel / kLanes<T>);
      const Chunks rest{units, std::min(units, kTasksPerWorker * team.count())};
      ParallelFor(team, rest.count + 2, [&](int64_t task, int) {
        if (task == 0) return Update(first, end, end, next), Factor(end, next);
        if (task > rest.count) return Swap(first, end, 0, first);
        Update(first, end, next + rest.Begin(task - 1) * kUnit,
               std::min(next + rest.Begin(task) * kUnit, columns_));
      });
    }
  }

 private:
  static constexpr int64_t kTasksPerWorker = 4;  // few, as each reads the whole panel

  // Factors columns [first, end), which have been updated by all before. Swaps stay within them.
  void Factor(int64_t first, int64_t end) {
    if (first >= std::min(end, steps_)) return;
    if (end - first <= kLine<T>) return FactorLeaf(first, end);
    const int64_t middle = first + CeilDiv(end - first, kLine<T>) / 2 * kLine<T>;
    Factor(first, middle);
    Update(first, middle, middle, end);
    Factor(middle, end);
    Swap(middle, end, first, middle);
  }

  // Applies the factored columns [first, end) to columns [left, right).
  void Update(int64_t first, int64_t end, int64_t left, int64_t right) const {
    if (left == right) return;
    end = std::min(end, steps_);
    Swap(first, end, left, right);
    T* const u = &a_(first, left);
    BlockedSubstitute<T>(a_.From(first, first), end - first, true, true, u, a_.row_stride,
                         right - left);
    SubtractProduct<T>(a_.From(end, first), u, &a_(end, left), a_.row_stride, rows_ - end,
                       end - first, right - left);
  }

  void Swap(int64_t first, int64_t end, int64_t left, int64_t right) const {
    for (int64_t k = first; k < std::min(end, steps_); ++k) {
      T *const row = &a_(k, 0), *const other = &a_(pivots_[k], 0);
      for (int64_t j = left; j < right && row != other; j += kLanes<T>) {
        const Vec<T> v = Load(row + j);
        Store(row + j, Load(other + j)), Store(other + j, v);
      }
    }
  }

  // Works on a transposed copy, so that vectors run down the columns. Each column takes in all
  // those before it in one pass.
  void FactorLeaf(int64_t first, int64_t end) {
    using V = Vec<T>;
    using Bits = Vec<IntegerOf<T>>;
    constexpr int kVectors = 4;  // at a time: as many sums in flight
    const int64_t height = rows_ - first, width = end - first;
    const int64_t stride = PaddedStride<T>(height + kVectors * kLanes<T>);
    const Matrix<T> leaf{leaf_.Reserve(kLine<T> * stride), 1, stride};
    Transpose<T>(&a_(first, first), a_.row_stride, height, width, leaf.data, stride);
    for (int64_t j = 0; j < width; ++j) {
      T* const column = &leaf(0, j);
      Unroll<kVectors>([&](auto v) { Store(column + height + v * kLanes<T>, V{}); });
      Substitute<T>(leaf, std::min(j, height), true, true, column, 1, 1);
      if (j >= height) continue;
      V largest{};
      for (int64_t i = j; i < height; i += kVectors * kLanes<T>) {
        V sums[kVectors];
        const auto for_each = [&](auto body) NUMR_INLINE_LAMBDA {
          Unroll<kVectors>([&](auto v) NUMR_INLINE_LAMBDA { body(sums[v], i + v * kLanes<T>); });
        };
        for_each([&](V& sum, int64_t at) { sum = Load(column + at); });
        for (int64_t k = 0; k < j; ++k)
          for_each([&](V& sum, int64_t at) { sum -= Load(&leaf(at, k)) * column[k]; });
        for_each(
            [&](V& sum, int64_t at) { Store(column + at, sum), largest = Max(Abs(sum), largest); });
      }
      const Bits below = Bits(Splat(ReduceMax(largest))) - 1;
      int64_t pivot = j;
      for (int64_t i = j; i < height; i += kLanes<T>) {
        const Bits sizes = Bits(Load(column + i)) & std::numeric_limits<IntegerOf<T>>::max();
        if (const uint64_t hits = GreaterBits(sizes, below)) {
          pivot = std::min(i + std::countr_zero(hits), height - 1);
          break;
        }
      }
      pivots_[first + j] = first + pivot;
      for (int64_t k = 0; k < width; ++k) std::swap(leaf(j, k), leaf(pivot, k));
      const T divisor = column[j] == 0 ? 1 : column[j];
      for (int64_t i = j + 1; i < height; i += kLanes<T>)
        Store(column + i, Load(column + i) / divisor);
    }
    Transpose<T>(leaf.data, stride, width, height, &a_(first, first), a_.row_stride);
  }

  const Matrix<T> a_;
  const int64_t rows_, columns_, steps_;
  int32_t* const pivots_;
  Scratch<T> leaf_;
};

// Both triangles are kept: U's rows are the vectors of the products, and L's their scalars.
template <typename T>
void Cholesky(Matrix<T> a, int64_t n, Workers workers) {
  if (n <= kCholeskyLeaf) {
    FactorCholesky(a.data, a.row_stride, n);
    for (int64_t i = 0; i < n; ++i) {
      for (int64_t j = 0; j < i; ++j) a(i, j) = a(j, i);
    }
    return;
  }
  const int64_t panel = PanelWidth(n), band = std::min<int64_t>(panel, 48), stride = a.row_stride;
  for (; n > panel; a = a.From(panel, panel), n -= panel) {
    Cholesky(a, panel, Workers());
    const int64_t rest = n - panel, bands = CeilDiv(rest, band);
    const Workers team = workers.For(rest * rest * panel / (4 * kLanes<T>));
    ParallelRanges(team, bands, 1, [&](int64_t begin, int64_t end) {
      const int64_t left = panel + begin * band, width = std::min(panel + end * band, n) - left;
      BlockedSubstitute<T>(a, panel, true, false, &a(0, left), stride, width);
      Transpose<T>(&a(0, left), stride, panel, width, &a(left, 0), stride);
    });
    ParallelFor(team, bands, [&](int64_t i, int) {
      const int64_t top = panel + i * band;
      SubtractProduct<T>(a.From(top, 0), &a(0, top), &a(top, top), stride, std::min(band, n - top),
                         panel, n - top);
    });
  }
  Cholesky(a, n, Workers());
}

}  // namespace

template <typename T>
void BlockedLu(T* a, int64_t rows, int64_t columns, int32_t* pivots, Workers workers) {
  Lu<T>(a, rows, columns, pivots).Run(workers);
}

template <typename T>
void BlockedCholesky(T* a, int64_t n, Workers workers) {
  Cholesky<T>({a, PaddedStride<T>(n)}, n, workers);
}

template <typename T>
void BlockedSubstitute(Matrix<const T> a, int64_t n, bool lower, bool unit_diagonal, T* b,
                       int64_t stride, int64_t width) {
  if (n <= kLeafRows) {
    // As rows of whole vectors, these are systems in lanes that share their matrix.
    return Substitute(a, n, lower, unit_diagonal, reinterpret_cast<Vec<T>*>(b), stride / kLanes<T>,
                      CeilDiv(width, kLanes<T>));
  }
  const int64_t size = CeilDiv(n, kLeafRows) / 2 * kLeafRows, rest = n - size;
  const int64_t early = lower ? 0 : rest, late = lower ? size : 0;
  BlockedSubstitute(a.From(early, early), size, lower, unit_diagonal, b + early * stride, stride,
                    width);
  SubtractProduct(a.From(late, early), b + early * stride, b + late * stride, stride, rest, size,
                  width);
  BlockedSubstitute(a.From(late, late), rest, lower, unit_diagonal, b + late * stride, stride,
                    width);
}

template void BlockedLu(float*, int64_t, int64_t, int32_t*, Workers);
template void BlockedLu(double*, int64_t, int64_t, int32_t*, Workers);
template void BlockedCholesky(float*, int64_t, Workers);
template void BlockedCholesky(double*, int64_t, Workers);
template void BlockedSubstitute(Matrix<const float>, int64_t, bool, bool, float*, int64_t, int64_t);
template void BlockedSubstitute(Matrix<const double>, int64_t, bool, bool, double*, int64_t,
                                int64_t);

}  // namespace numr
