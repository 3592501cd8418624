// The algorithms of the sorting family on a GPU.
#pragma once

#include <limits>
#include <optional>

#include "common/sort_problem.h"
#include "cuda/indexing.cuh"

namespace numr {

inline constexpr int kLongestNetworkRow = 4096;

// With `labels`, which are laid out like the input, each element's label stands for its index.
// Where it is not `needed`, the sort may do nothing.
void SortWithLabels(const SortProblem& problem, const int32_t* labels, Condition needed,
                    const Workers& workers);
void NetworkSort(const SortProblem& problem, const int32_t* labels, const Workers& workers);
void RadixSort(const SortProblem& problem, const int32_t* labels, Condition needed,
               const Workers& workers);

// TopK, within the two limits below.
void TeamSelect(const SortProblem& problem, const Workers& workers);
constexpr int MostHeldByLane(int key_bytes) { return key_bytes < 4 ? 32 : 16; }  // in registers
inline constexpr int64_t kLongestTeamRow = 0xffff;  // that words have positions for

// TopK, where `keep` is at most kWarp.
void WarpSelect(const SortProblem& problem, const Workers& workers);

// The only parts of each row that need be read: `count` ascending groups of 2^bits elements.
struct Groups {
  const int32_t* numbers = nullptr;  // laid out like the rows
  int64_t count = 0;
  int bits = 0;
};

// Finds the same elements as TopK. Unless it `ranks` them, they stay in input order.
struct Selection {
  SortProblem problem;
  Groups groups = {};
  bool ranks = false;
};

inline constexpr int kMostRanked = 128;  // by comparing all pairs
bool CanRank(const Selection& selection);

// `first` has the same rows and element width. Where it can, it shares a launch with the other.
void RadixSelect(const std::optional<Selection>& first, const Selection& selection,
                 const Workers& workers);

// A key that is greater for an element that comes earlier in a top-k.
template <typename Key>
class Merit {
 public:
  explicit Merit(const SortProblem& problem)
      : order_(problem.dtype, {!problem.order.descending, true}) {}

  NUMR_DEVICE WideKey<Key> operator()(Key bits) const { return order_.Distinct(bits); }
  NUMR_DEVICE Key BitsOf(Key merit) const { return order_.BitsOf(merit); }
  NUMR_DEVICE Key worst_bits() const { return BitsOf(std::numeric_limits<Key>::min()); }

 private:
  KeyOrder<Key> order_;
};

}  // namespace numr
