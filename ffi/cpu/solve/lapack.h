// SciPy's BLAS and LAPACK, for large matrices. Python hands over the routines on first need.
// They bring their own threads, so calls take turns, and our own threads should be idle meanwhile.
#pragma once

#include <cstdint>
#include <string_view>

namespace numr::lapack {

void Install(std::string_view name, void* routine);
bool Installed();

// Column-major and in place. Pivots are 0-based.
template <typename T>
void FactorLu(T* a, int64_t rows, int64_t columns, int32_t* pivots);

// Turns the upper triangle of row-major `a` into U, where a = U'U. Returns whether that exists.
template <typename T>
bool FactorCholesky(T* a, int64_t n, int64_t stride);

// Overwrites row-major b with the solution for a triangle of `a`.
template <typename T>
void SolveTriangular(const T* a, bool column_major, bool lower, bool unit_diagonal, int64_t n, T* b,
                     int64_t right_sides, int64_t b_stride);

}  // namespace numr::lapack
