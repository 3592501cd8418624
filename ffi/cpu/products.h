// The micro-kernel of dense convolutions and large solvers: a matrix product whose operands are
// addressed through tables of offsets. The tables decide which axes play which part.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace numr {

using Offsets = std::vector<int64_t>;

struct Step {
  int64_t a, b;
};

// How much of the operand `a` one multiplication takes.
enum class Factor {
  kScalar,
  kPiece,  // 16 bytes, against each piece of b's vector; a piece's lanes add up to one lane of c
  kVector,
  kPair,  // a float that holds two bfloat16s, as b's lanes then do; needs MultipliesPairs()
};

bool MultipliesPairs();

// For each row r and each vector v, this computes the vector
//
//   c[c_rows[r] + c_vectors[v]] = start + sum over steps s of A * b[b_vectors[v] + s.b]
//
// where A is the `factor` at a[a_rows[r] + s.a]. With pieces, c's vector has only a lane for each.
// kSubtract takes the sum from c. Unless c is read, vectors of c may overlap where their values
// agree.
template <typename T>
struct Products {
  enum Start { kZero, kAccumulate, kSubtract, kBiasPerRow, kBiasPerVector };

  const T* a;
  const T* b;
  T* c;
  std::span<const Step> steps;
  int64_t rows, vectors;
  const int64_t *a_rows, *c_rows;
  const int64_t *b_vectors, *c_vectors;
  Factor factor = Factor::kScalar;
  Start start = kZero;
  const T* bias = nullptr;  // read at r, or at c_vectors[v]

  void Run() const;
};

// first, first + step, and so on.
inline Offsets Progression(int64_t count, int64_t step, int64_t first = 0) {
  Offsets offsets(count);
  for (int64_t& offset : offsets) offset = first, first += step;
  return offsets;
}

}  // namespace numr
