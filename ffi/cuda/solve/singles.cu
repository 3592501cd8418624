// Many tiny matrices, a thread to each. A block copies its matrices and right sides into shared
// memory, so that all traffic to global memory is coalesced. Each thread factors its matrix in
// registers and substitutes one right side at a time. Results leave the way that operands came.
#include <cuda_pipeline.h>

#include "cuda/solve/determinant.cuh"

namespace numr {
namespace {

constexpr int kLargestFactored = 8;       // that the registers hold
constexpr int64_t kLeastMatrices = 2048;  // with fewer, teams keep more of the GPU busy
constexpr int64_t kMostBytes = 1300;      // per thread, so that several warps share a processor
template <typename T>
constexpr int kLargest = sizeof(T) == 4 ? 16 : 12;

constexpr int BlockFor(int n) { return n <= 4 ? 4 * kWarp : n <= 6 ? 2 * kWarp : kWarp; }

// An array of items in shared memory. An odd distance between them keeps lanes on separate banks.
struct Staging {
  explicit Staging(int64_t size) : size(size), padding(size % 2 == 0) {}

  constexpr int stride() const { return size.value() + padding; }

  // Calls copy(index in shared memory, index in global memory) for the block's items.
  template <typename Copy>
  NUMR_DEVICE void ForEach(int items, Copy copy) const {
#pragma unroll 4
    for (int i = threadIdx.x; i < items * size.value(); i += blockDim.x)
      copy(i + padding * size.Divide(i).quotient, i);
  }
  template <typename T>
  NUMR_DEVICE void Fetch(T* to, const T* array, int64_t first, int items) const {
    const T* const from = array + first * size.value();
    ForEach(items, [&](int i, int j) { __pipeline_memcpy_async(to + i, from + j, sizeof(T)); });
  }
  template <typename T>
  NUMR_DEVICE void Store(const T* from, T* array, int64_t first, int items) const {
    T* const to = array + first * size.value();
    ForEach(items, [&](int i, int j) { to[j] = from[i]; });
  }

  Divisor<int32_t> size;
  int padding;
};

// Overwrites `lu`, and gives the row swaps. A zero pivot leaves its column as it is, as in LAPACK.
template <typename T, int n>
NUMR_DEVICE void FactorLu(T* lu, int (&swaps)[n]) {
  T a[n][n];
#pragma unroll
  for (int i = 0; i < n * n; ++i) a[i / n][i % n] = lu[i];
#pragma unroll
  for (int k = 0; k < n; ++k) {
    int pivot = k;
    WideKey<T> largest = Magnitude(a[k][k]);
#pragma unroll
    for (int i = k + 1; i < n; ++i) {
      if (Magnitude(a[i][k]) > largest) largest = Magnitude(a[i][k]), pivot = i;
    }
    swaps[k] = pivot;
#pragma unroll
    for (int i = (k + 1) * n; i < n * n; ++i) {
      const T own = a[i / n][i % n], top = a[k][i % n];
      a[i / n][i % n] = pivot == i / n ? top : own, a[k][i % n] = pivot == i / n ? own : top;
    }
    const T divisor = a[k][k] == 0 ? 1 : a[k][k];
#pragma unroll
    for (int i = k + 1; i < n; ++i) {
      a[i][k] /= divisor;
#pragma unroll
      for (int j = k + 1; j < n; ++j) a[i][j] -= a[i][k] * a[k][j];
    }
  }
#pragma unroll
  for (int i = 0; i < n * n; ++i) lu[i] = a[i / n][i % n];
}

// Overwrites `a` with L, where a = LL', or with a triangle of NaNs where there is none.
template <typename T, int n>
NUMR_DEVICE void FactorCholesky(T* a, bool symmetrize) {
  T l[n][n];
  bool positive = true;
#pragma unroll
  for (int i = 0; i < n; ++i) {
#pragma unroll
    for (int j = 0; j <= i; ++j) {
      T rest = symmetrize && j < i ? (a[i * n + j] + a[j * n + i]) / 2 : a[i * n + j];
#pragma unroll
      for (int k = 0; k < j; ++k) rest -= l[i][k] * l[j][k];
      positive &= j < i || rest > 0;
      l[i][j] = j < i ? rest / l[j][j] : sqrt(rest);
    }
  }
#pragma unroll
  for (int i = 0; i < n * n; ++i) a[i] = i % n > i / n ? 0 : positive ? l[i / n][i % n] : NAN;
}

template <bool kLower, typename T, int n>
NUMR_DEVICE void Substitute(const T* a, bool transposed, bool unit_diagonal, T (&x)[n]) {
  const int down = transposed ? 1 : n, right = transposed ? n : 1;
#pragma unroll
  for (int step = 0; step < n; ++step) {
    const int i = kLower ? step : n - 1 - step;
#pragma unroll
    for (int before = 0; before < step; ++before) {
      const int j = kLower ? before : n - 1 - before;
      x[i] -= a[i * down + j * right] * x[j];
    }
    if (!unit_diagonal) x[i] /= a[i * (n + 1)];
  }
}

// `x` holds the right sides, if there are any, and receives the solution.
template <typename T, int n>
NUMR_DEVICE void SolveOne(const SolveProblem& p, int64_t item, T* a, T* x) {
  int swaps[n];
#pragma unroll
  for (int k = 0; k < n; ++k)
    swaps[k] = p.pivots ? CheckedPivot(p.pivots.as<int32_t>()[item * n + k], k, n) : k;
  if constexpr (n <= kLargestFactored) {
    if (p.method == p.kCholesky) return FactorCholesky<T, n>(a, p.symmetrize);
    if (p.method == p.kLu) FactorLu(a, swaps);
    ScaledProduct<T> product{1, 0};
#pragma unroll
    for (int k = 0; k < n; ++k) {
      if (p.new_pivots) p.new_pivots.as<int32_t>()[item * n + k] = swaps[k];
      if (p.wants_determinant())
        product = product * ScaledProduct<T>::Of(swaps[k] == k ? a[k * (n + 1)] : -a[k * (n + 1)]);
    }
    if (p.wants_determinant()) product.WriteAsDeterminant(p, item);
  }
  if (!p.x) return;

  const int sides = p.right_sides;
  const bool alone = p.method == p.kTriangular, lower = p.lower != p.transposed;
#pragma unroll 1
  for (T* side = x; side < x + sides; ++side) {
    const auto swap = [&](int k) { std::swap(side[k * sides], side[swaps[k] * sides]); };
    T column[n];
    if (!p.b) {
#pragma unroll
      for (int k = 0; k < n; ++k) side[k * sides] = side == x + k;
    }
    if (!alone && !p.transposed) {
#pragma unroll
      for (int k = 0; k < n; ++k) swap(k);
    }
#pragma unroll
    for (int k = 0; k < n; ++k) column[k] = side[k * sides];
    if (!alone || lower)
      Substitute<true>(a, p.transposed, alone ? p.unit_diagonal : !p.transposed, column);
    if (!alone || !lower)
      Substitute<false>(a, p.transposed, alone ? p.unit_diagonal : p.transposed, column);
#pragma unroll
    for (int k = 0; k < n; ++k) side[k * sides] = column[k];
    if (!alone && p.transposed) {
#pragma unroll
      for (int k = n - 1; k >= 0; --k) swap(k);
    }
  }
}

template <typename T, int n>
__global__ void __launch_bounds__(BlockFor(n))
    SolveEach(const __grid_constant__ SolveProblem p, int64_t count, Staging a, Staging x) {
  const int64_t first = int64_t{blockIdx.x} * BlockFor(n);
  const int items = std::min<int64_t>(count - first, BlockFor(n));
  T *const matrices = DynamicShared<T>(), *const sides = matrices + BlockFor(n) * a.stride();
  a.Fetch(matrices, p.a.as<T>(), first, items);
  if (p.b) x.Fetch(sides, p.b.as<T>(), first, items);
  __pipeline_commit();
  __pipeline_wait_prior(0);
  __syncthreads();
  if (threadIdx.x < items)
    SolveOne<T, n>(p, GridThread(), matrices + threadIdx.x * a.stride(),
                   sides + threadIdx.x * x.stride());
  __syncthreads();
  if (p.factors) a.Store(matrices, p.factors.as<T>(), first, items);
  if (p.x) x.Store(sides, p.x.as<T>(), first, items);
}

template <typename T, int n = 1>
void Launch(const SolveProblem& p, int64_t count, const Workers& workers) {
  if constexpr (n < kLargest<T>) {
    if (p.rows > n) return Launch<T, n + 1>(p, count, workers);
  }
  const Staging a(n * n), x(n * p.right_sides);
  const int64_t bytes = (a.stride() + (p.x ? x.stride() : 0)) * sizeof(T);
  workers.Launch(SolveEach<T, n>, {CeilDiv(count, BlockFor(n)), BlockFor(n), BlockFor(n) * bytes},
                 p, count, a, x);
}

}  // namespace

template <typename T>
bool SolveSingly(const SolveProblem& p, const Broadcast& batch, const Workers& workers) {
  const bool factors = p.method == p.kLu || p.method == p.kCholesky || p.wants_determinant();
  const auto is_shared = [&](Input array, int i) { return array && batch.axis(0).strides[i] != 1; };
  const int64_t bytes = p.rows * (p.rows + p.right_sides) * sizeof(T);
  if (batch.size() < kLeastMatrices || p.rows != p.columns || p.cofactors ||
      p.rows > (factors ? kLargestFactored : kLargest<T>) || bytes > kMostBytes ||
      BlockFor(p.rows) * (bytes + 2 * sizeof(T)) > kPortableSharedBytes / 2 || is_shared(p.a, 0) ||
      is_shared(p.b, 1) || is_shared(p.pivots, 2) || batch.axis(1).size > 1) {
    return false;
  }
  Launch<T>(p, batch.size(), workers);
  return true;
}

template bool SolveSingly<float>(const SolveProblem&, const Broadcast&, const Workers&);
template bool SolveSingly<double>(const SolveProblem&, const Broadcast&, const Workers&);

}  // namespace numr
