// SciPy's integers may be 32 or 64 bits wide. Scalars are passed as 64 bits, which on a
// little-endian machine serves both.
#include "cpu/solve/lapack.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <mutex>
#include <vector>

namespace numr::lapack {
namespace {

static_assert(std::endian::native == std::endian::little);

enum Routine { kGetrf, kPotrf, kTrsm };
constexpr std::array<std::string_view, 6> kNames = {"sgetrf", "dgetrf", "spotrf",
                                                    "dpotrf", "strsm",  "dtrsm"};
std::array<std::atomic<void*>, kNames.size()> routines;
std::mutex turn;

template <typename T, typename... Arguments>
void Call(Routine routine, Arguments*... arguments) {
  const std::lock_guard lock(turn);
  reinterpret_cast<void (*)(Arguments*...)>(routines[2 * routine + (sizeof(T) == 8)].load())(
      arguments...);
}

}  // namespace

void Install(std::string_view name, void* routine) {
  routines.at(std::ranges::find(kNames, name) - kNames.begin()) = routine;
}

bool Installed() {
  return std::ranges::all_of(routines, [](const auto& routine) { return routine != nullptr; });
}

template <typename T>
void FactorLu(T* a, int64_t rows, int64_t columns, int32_t* pivots) {
  const int64_t count = std::min(rows, columns);
  std::vector<int32_t> found(2 * count + 2);
  int64_t info = 0;
  Call<T>(kGetrf, &rows, &columns, a, &rows, found.data(), &info);
  // Pivots count from 1, so a zero is the upper half of a 64-bit integer.
  const int step = found[1] == 0 ? 2 : 1;
  for (int64_t i = 0; i < count; ++i) pivots[i] = found[i * step] - 1;
}

template <typename T>
bool FactorCholesky(T* a, int64_t n, int64_t stride) {
  int64_t info = 0;
  Call<T>(kPotrf, "L", &n, a, &stride, &info);
  return info == 0;
}

// To BLAS, row-major b is its transpose, so the system is x' a' = b', solved from the right.
template <typename T>
void SolveTriangular(const T* a, bool column_major, bool lower, bool unit_diagonal, int64_t n, T* b,
                     int64_t right_sides, int64_t b_stride) {
  const T one = 1;
  Call<T>(kTrsm, "R", lower == column_major ? "L" : "U", column_major ? "T" : "N",
          unit_diagonal ? "U" : "N", &right_sides, &n, &one, a, &n, b, &b_stride);
}

template void FactorLu(float*, int64_t, int64_t, int32_t*);
template void FactorLu(double*, int64_t, int64_t, int32_t*);
template bool FactorCholesky(float*, int64_t, int64_t);
template bool FactorCholesky(double*, int64_t, int64_t);
template void SolveTriangular(const float*, bool, bool, bool, int64_t, float*, int64_t, int64_t);
template void SolveTriangular(const double*, bool, bool, bool, int64_t, double*, int64_t, int64_t);

}  // namespace numr::lapack
