// The solver family's entry points.
#pragma once

#include "common/broadcast.h"
#include "common/dtype.h"
#include "common/workers.h"

namespace numr {

// Every solver is some of these stages, run on a matrix while it is in the cache. Matrices are
// row-major float32 or float64, and pivots are int32 row swaps. Null arrays are absent.
struct SolveProblem {
  // What becomes of `a`, and so how `b` is solved for.
  enum Method {
    kTriangular,  // a is a triangle
    kFactored,    // a and `pivots` are an LU factorisation
    kLu,          // a is factored with partial pivoting
    kCholesky,    // a is factored, and there is no b
    kPermute,     // there is no a: b's rows are swapped
  };

  Method method;
  int64_t rows, columns;  // of a; square unless only factored by kLu
  int64_t pivot_count;
  int64_t right_sides;  // columns of b and x
  bool transposed = false;
  bool lower = false, unit_diagonal = false;  // kTriangular
  bool symmetrize = false;                    // kCholesky; otherwise it reads the lower triangle
  bool cofactors = false;                     // kLu: x is multiplied by the determinant

  // The batch's operands, in this order. Without b, x solves for the identity.
  Input a = {}, b = {}, pivots = {};

  Output x = {}, factors = {}, new_pivots = {};
  Output determinant = {};
  Output mantissa = {}, exponent = {};  // of the determinant, which cannot overflow in this form

  constexpr bool wants_determinant() const {
    return determinant || mantissa || exponent || cofactors;
  }
  constexpr bool has_no_results() const {
    return rows * (x ? right_sides : columns) == 0 && !wants_determinant();
  }
};

// A pivot outside the matrix swaps nothing.
constexpr int32_t CheckedPivot(int32_t pivot, int64_t k, int64_t rows) {
  return 0 <= pivot && pivot < rows ? pivot : k;
}

void Solve(const SolveProblem& problem, int float_bytes, const Broadcast& batch,
           const Workers& workers);

// product = a b, where either operand may be stored transposed.
struct ProductProblem {
  int64_t rows, terms, columns;
  bool transposed_a, transposed_b;
  Input a, b;
  Output product;
};

void MultiplySmall(const ProductProblem& problem, int float_bytes, const Broadcast& batch,
                   const Workers& workers);

}  // namespace numr
