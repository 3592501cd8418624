// The solver family's FFI targets. Each describes its stages as a SolveProblem.
#include <algorithm>

#include "common/solve_problem.h"
#include "handlers/call.h"

namespace numr {
namespace {

// Collects a call's arrays, and checks them against each other.
class Builder {
 public:
  Builder(const Call& call, SolveProblem::Method method)
      : call_(call), problem_{method, 0, 0, 0, 0} {}

  SolveProblem* operator->() { return &problem_; }

  Builder& A(int position, bool square = true) {
    const Array& a = operands_[0].emplace(Floats(call_.Operand(position), 2));
    problem_.rows = a.Rows(1).length, problem_.columns = a.Rows().length;
    Require(!square || problem_.rows == problem_.columns, "the matrix is not square");
    problem_.a = a.elements();
    return *this;
  }

  // Beside a matrix, one right side may lack its last axis, and x then does too.
  Builder& B(int position) {
    const Array& b = operands_[1].emplace(Floats(call_.Operand(position), 1));
    is_vector_ = operands_[0] && b.dims.size() + 1 == operands_[0]->dims.size();
    const int64_t rows = b.Rows(!is_vector_).length;
    if (!operands_[0]) problem_.rows = problem_.columns = rows;
    Require(rows == problem_.rows, "the right sides do not match the matrix");
    problem_.right_sides = is_vector_ ? 1 : b.Rows().length;
    problem_.b = b.elements();
    return *this;
  }

  Builder& Pivots(int position) {
    const Array& pivots = operands_[2].emplace(call_.Operand(position));
    problem_.pivot_count = pivots.Rows().length;
    Require(pivots.dtype == kPivotType && (operands_[0] ? problem_.pivot_count == problem_.rows
                                                        : problem_.pivot_count <= problem_.rows),
            "the pivots do not match the matrix");
    problem_.pivots = pivots.elements();
    return *this;
  }

  Output Result(int position, std::initializer_list<int64_t> core, bool pivots = false) {
    const auto result = call_.Result(position);
    if (!result) return {};
    const Dims batch = Batched{*result, int(core.size())}.batch();
    Require(result->dtype == (pivots ? kPivotType : *dtype_) &&
                std::ranges::equal(result->dims.last(core.size()), core) &&
                (!batch_ || std::ranges::equal(batch_->dims, batch)),
            "a result does not match the operands");
    batch_ = {result->dtype, batch, nullptr};
    return result->elements();
  }

  void RunForX() {
    problem_.x =
        is_vector_ ? Result(0, {problem_.rows}) : Result(0, {problem_.rows, problem_.right_sides});
    Run();
  }

  void Run() {
    Require(batch_.has_value(), "no result is wanted");
    const std::vector<int64_t> ones(batch_->dims.size(), 1);
    const Array absent{{}, ones, nullptr};
    const auto operand = [&](int i, int rank) {
      return operands_[i] ? Batched{*operands_[i], rank} : Batched{absent, 0};
    };
    Solve(problem_, dtype_->bytes,
          call_.BatchOf({*batch_, 0}, {operand(0, 2), operand(1, 2 - is_vector_), operand(2, 1)}),
          call_.workers());
  }

 private:
  static constexpr DType kPivotType{DType::kSigned, 4};

  Array Floats(Array array, size_t rank) {
    Require(array.dtype.is_float() && array.dtype.bytes >= 4 &&
                dtype_.value_or(array.dtype) == array.dtype && array.dims.size() >= rank,
            "matrices must be all float32 or all float64");
    dtype_ = array.dtype;
    return array;
  }

  const Call& call_;
  SolveProblem problem_;
  std::optional<Array> operands_[3];  // a, b and the pivots
  std::optional<Array> batch_;        // has the results' batch axes
  std::optional<DType> dtype_;
  bool is_vector_ = false;
};

// (a, b) -> x
void HandleTriangular(const Call& call) {
  Builder problem(call, SolveProblem::kTriangular);
  problem->transposed = call.Attribute("transposed");
  problem->lower = call.Attribute("lower");
  problem->unit_diagonal = call.Attribute("unit_diagonal");
  problem.A(0).B(1).RunForX();
}

// (a, b) -> x
void HandleSolve(const Call& call) { Builder(call, SolveProblem::kLu).A(0).B(1).RunForX(); }

// (lu, b, pivots[, a]) -> x. The matrix itself is there for derivatives alone.
void HandleLuSolve(const Call& call) {
  Builder problem(call, SolveProblem::kFactored);
  problem->transposed = call.Attribute("transposed");
  problem.A(0).B(1).Pivots(2).RunForX();
}

// (b, pivots) -> x
void HandlePermute(const Call& call) {
  Builder problem(call, SolveProblem::kPermute);
  problem->transposed = call.Attribute("transposed");
  problem.B(0).Pivots(1).RunForX();
}

// a -> its inverse
void HandleInverse(const Call& call) {
  Builder problem(call, SolveProblem::kLu);
  problem->right_sides = problem.A(0)->rows;
  problem.RunForX();
}

// a -> (lu, pivots)
void HandleLu(const Call& call) {
  Builder problem(call, SolveProblem::kLu);
  problem.A(0, false);
  problem->factors = problem.Result(0, {problem->rows, problem->columns});
  problem->new_pivots = problem.Result(1, {std::min(problem->rows, problem->columns)}, true);
  problem.Run();
}

// a -> l
void HandleCholesky(const Call& call) {
  Builder problem(call, SolveProblem::kCholesky);
  problem.A(0);
  problem->symmetrize = call.Attribute("symmetrize");
  problem->factors = problem.Result(0, {problem->rows, problem->rows});
  problem.Run();
}

// a, or (lu, pivots) -> (determinant, its mantissa, its exponent, cofactors, transposed inverse)
void HandleDeterminant(const Call& call) {
  const bool factored = call.operand_count() > 1;
  Builder problem(call, factored ? SolveProblem::kFactored : SolveProblem::kLu);
  problem.A(0);
  if (factored) problem.Pivots(1);
  problem->determinant = problem.Result(0, {});
  problem->mantissa = problem.Result(1, {});
  problem->exponent = problem.Result(2, {});
  const int64_t n = problem->right_sides = problem->rows;
  const Output cofactors = problem.Result(3, {n, n}), inverse = problem.Result(4, {n, n});
  Require(!cofactors || !inverse, "only one of the cofactors and the inverse can be had");
  problem->x = cofactors ? cofactors : inverse;
  problem->cofactors = bool(cofactors);
  problem->transposed = true;
  if (!problem->x) problem->right_sides = 0;
  problem.Run();
}

// (a, b) -> their product
void HandleSmallProducts(const Call& call) {
  const Array a = call.Operand(0), b = call.Operand(1), product = call.OnlyResult();
  const bool flip_a = call.Attribute("transposed_a"), flip_b = call.Attribute("transposed_b");
  const int64_t rows = a.Rows(!flip_a).length, terms = a.Rows(flip_a).length,
                columns = b.Rows(flip_b).length;
  Require(
      a.dtype.is_float() && a.dtype.bytes >= 4 && b.dtype == a.dtype && product.dtype == a.dtype,
      "matrices must be all float32 or all float64");
  Require(b.Rows(!flip_b).length == terms && product.Rows(1).length == rows &&
              product.Rows().length == columns,
          "the matrices do not match");
  MultiplySmall(
      {rows, terms, columns, flip_a, flip_b, a.elements(), b.elements(), product.elements()},
      a.dtype.bytes, call.BatchOf({product, 2}, {{a, 2}, {b, 2}}), call.workers());
}

const Registration<HandleTriangular> kTriangular("numr_solve_triangular");
const Registration<HandleSolve> kSolve("numr_solve");
const Registration<HandleLuSolve> kLuSolve("numr_lu_solve");
const Registration<HandlePermute> kPermute("numr_permute_rows");
const Registration<HandleInverse> kInverse("numr_inv");
const Registration<HandleLu> kLu("numr_lu_factor");
const Registration<HandleCholesky> kCholesky("numr_cholesky");
const Registration<HandleDeterminant> kDeterminant("numr_det");
const Registration<HandleSmallProducts> kSmallProducts("numr_small_products");

}  // namespace
}  // namespace numr
