#pragma once

#include "common/key_order.h"
#include "cpu/memory.h"
#include "cpu/parallel.h"

namespace numr {

// A table in sort's order, perhaps by way of a sorter. An unsorted one gives meaningless positions,
// but they are still in [0, length].
template <typename Int>
struct Table {
  DType dtype;
  const Int* entries;
  int64_t length;
  Input sorter = {};
  int64_t entry_count = 0;  // what the sorter's positions are clamped to
};

inline constexpr int64_t kQueryBlock = 256;

// How far one query's table and sorter lie from those of a Table.
struct TableOffsets {
  int64_t entries, sorter;
};

// Answers queries on one table at a time. `Int` is the signed integer of the dtype's width.
template <typename Int>
class TableSearch {
 public:
  // `queries` says how many will come, which decides how much preparation pays.
  void Prepare(const Table<Int>& table, int64_t queries, Workers workers);

  // Writes how many entries precede each query or, with `right`, precede it or tie with it.
  void Search(const Int* queries, int64_t count, bool right, Output positions,
              Workers workers) const;

  // What Prepare and Search take on one worker, roughly.
  static int64_t Cycles(int64_t length, int64_t queries) {
    return Choose(length, queries).cycles + 8 * queries + 50;
  }

  // Whether tables that get so few queries are best searched together, by SearchTables.
  static bool SuitsSearchTables(int64_t length, int64_t queries);

  // Prepare and Search for up to kQueryBlock queries, each in its own table.
  void SearchTables(const Table<Int>& first, const TableOffsets* offsets, const Int* queries,
                    int64_t count, bool right, Output positions);

 private:
  using Key = WideKey<Int>;
  enum class Method { kCompareAll, kDirectory, kBisection };

  // A monotone map from keys to cells. It skips the keys between two ranges.
  struct Cells {
    Key low, gap_begin, gap_end, high;
    int shift;

    uint32_t operator()(Key key) const;
  };

  struct Choice {
    Method method;
    int64_t cycles;  // roughly
  };
  static Choice Choose(int64_t length, int64_t queries);
  template <typename PositionOf>
  void ReadKeys(int64_t count, PositionOf position_of, Key* keys) const;
  void BuildDirectory(Workers workers);
  void CompareAll(const Key* queries, int64_t count, Key* positions) const;
  void LookUp(const Key* queries, int64_t count, Key* positions) const;
  template <typename Position>
  void Bisect(const Key* queries, int64_t count, Position* positions) const;

  Table<Int> table_{};
  const TableOffsets* offsets_ = nullptr;  // one per query, in SearchTables
  Method method_{};
  Key* keys_ = nullptr;  // not for bisection
  Cells cells_{};
  uint32_t* directory_ = nullptr;
  Scratch<Key> key_storage_;
  Scratch<uint32_t> directory_storage_;
};

}  // namespace numr
