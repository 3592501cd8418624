// What the two ways of finding distinct values share.
#pragma once

#include "common/search_problems.h"
#include "cuda/indexing.cuh"

namespace numr {

// `size` entries for each row. Writes past them, or to an unwanted list, are dropped.
struct List {
  List(Output array, int64_t size) : array(array), size(array ? size : 0) {}

  NUMR_DEVICE List InRow(int64_t row) const {
    List own = *this;
    own.array = array + row * size;
    return own;
  }
  template <typename Int>
  NUMR_DEVICE void Put(int64_t rank, Int value) const {
    if (rank < size) array.as<Int>()[rank] = value;
  }
  NUMR_DEVICE void PutIndex(int64_t rank, int64_t index) const {
    if (rank < size) StoreIndex(array, rank, index);
  }

  Output array;
  int64_t size;
};

// Where the distinct values go. `table` has those that are searched, and is not padded.
struct Listing {
  NUMR_DEVICE Listing InRow(int64_t row) const {
    return {values.InRow(row), table.InRow(row), counts.InRow(row)};
  }
  constexpr int64_t padded() const { return std::max(values.size, counts.size); }

  template <typename Int>
  NUMR_DEVICE void Put(int64_t rank, Int value, int64_t count) const {
    values.Put(rank, value), table.Put(rank, value), counts.PutIndex(rank, count);
  }
  template <typename Int>
  NUMR_DEVICE void Pad(int64_t rank, Int least) const {
    values.Put(rank, least), counts.PutIndex(rank, 0);
  }

  List values, table, counts;
};

// Tries to write the listing and `distinct` without sorting. Returns whether they are still to do.
Condition ListFewValues(const UniqueProblem& problem, const Listing& listing,
                        const Workers& workers);

}  // namespace numr
