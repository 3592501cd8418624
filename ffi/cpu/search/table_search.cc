// Queries go in blocks, by one of three methods:
//
// - Compare all, for a tiny table: each entry against vectors of queries.
// - A directory, for many queries: the leading bits of a query select a cell, whose first entry the
//   directory gives. One vector comparison from there usually finds the answer, so a query costs
//   two cache misses, not log n. Sorted queries make both sequential.
// - Bisection, for few queries and those that fell in a crowded cell: a whole block descends in
//   step without branches, so that its cache misses overlap. The table is read in place, and one
//   vector comparison can take the last four steps.
#include "cpu/search/table_search.h"

#include <algorithm>
#include <limits>
#include <vector>

#include "common/shapes.h"
#include "cpu/simd_intrinsics.h"

namespace numr {
namespace {

// How many adjacent entries a query is compared with at once.
constexpr int kWindow = 16;
// The directory's range leaves out this share of the entries at each end and beside zero. Outliers
// and tiny floats would otherwise stretch it over many empty cells.
constexpr int64_t kTrimmedShare = 2048;
// A table of up to this size stays in the L2 cache, where prefetching only costs time.
constexpr int64_t kCachedBytes = 256 << 10;

template <typename Int>
void ToKeys(DType dtype, const Int* elements, int64_t count, WideKey<Int>* keys) {
  const KeyOrder<Int> order(dtype, {});
  if (order.merges()) {
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) keys[i] = order.Merged(elements[i]);
  } else {
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) keys[i] = order.Distinct(elements[i]);
  }
}

// How many of the window's keys, which `load(offset)` gives a vector at a time, are below `query`.
template <typename Key, typename LoadKeys>
NUMR_INLINE uint64_t CountInWindow(Key query, LoadKeys load) {
  uint64_t below = 0;
  Unroll<kWindow / kLanes<Key>>([&](auto j) NUMR_INLINE_LAMBDA {
    below += std::popcount(GreaterBits(Splat(query), load(j * kLanes<Key>)));
  });
  return below;
}

}  // namespace

template <typename Int>
NUMR_INLINE uint32_t TableSearch<Int>::Cells::operator()(Key key) const {
  using U = Unsigned<Key>;
  const U below = U(Min(Max(key, low), gap_begin)) - U(low);
  const U above = U(Min(Max(key, gap_end), high)) - U(gap_end);
  return (below + above) >> shift;
}

// The keys at up to kQueryBlock positions of the sorted order.
template <typename Int>
template <typename PositionOf>
void TableSearch<Int>::ReadKeys(int64_t count, PositionOf position_of, Key* keys) const {
  Int elements[kQueryBlock];
  const Int* const entries = table_.entries;
  if (table_.sorter) {
    VisitIndex(table_.sorter.bytes, [&]<typename Index>() {
      const Index* const sorter = table_.sorter.template as<Index>();
      const int64_t size = table_.entry_count;
      for (int64_t i = 0; i < count; ++i) {
        const TableOffsets offsets = offsets_ ? offsets_[i] : TableOffsets{};
        const int64_t at = sorter[offsets.sorter + position_of(i)];
        elements[i] =
            entries[offsets.entries + std::clamp<int64_t>(at < 0 ? at + size : at, 0, size - 1)];
      }
    });
  } else if (offsets_) {
#pragma GCC unroll 4
    for (int64_t i = 0; i < count; ++i) elements[i] = entries[offsets_[i].entries + position_of(i)];
  } else {
#pragma GCC unroll 4
    for (int64_t i = 0; i < count; ++i) elements[i] = entries[position_of(i)];
  }
  ToKeys(table_.dtype, elements, count, keys);
}

template <typename Int>
auto TableSearch<Int>::Choose(int64_t length, int64_t queries) -> Choice {
  // The keys and the directory must also stay within the scratch allowance.
  const int64_t steps = std::bit_width(uint64_t(length));
  const int64_t bisection = 5 * queries * steps / 2;
  const int64_t directory = 5 * queries + 3 * length + 500;
  const int64_t compare_all =
      length > 1024 ? bisection
                    : RoundUp(queries, 4 * kLanes<Key>) * length / kLanes<Key> * 2 / 3 + 150;
  const bool fits =
      length < std::numeric_limits<int32_t>::max() - kWindow &&
      length * (sizeof(Key) + 4) <= 2 * ((length + queries) * sizeof(Int) + queries * 4);
  if (compare_all < std::min(directory, bisection)) return {Method::kCompareAll, compare_all};
  if (fits && directory < bisection) return {Method::kDirectory, directory};
  return {Method::kBisection, bisection};
}

template <typename Int>
bool TableSearch<Int>::SuitsSearchTables(int64_t length, int64_t queries) {
  return queries <= kQueryBlock / 4 && Choose(length, queries).method == Method::kBisection;
}

template <typename Int>
void TableSearch<Int>::SearchTables(const Table<Int>& first, const TableOffsets* offsets,
                                    const Int* queries, int64_t count, bool right,
                                    Output positions) {
  table_ = first;
  offsets_ = offsets;
  method_ = Method::kBisection;
  Search(queries, count, right, positions, Workers());
}

template <typename Int>
void TableSearch<Int>::Prepare(const Table<Int>& table, int64_t queries, Workers workers) {
  const int64_t length = table.length;
  table_ = table;
  offsets_ = nullptr;
  method_ = Choose(length, queries).method;
  if (method_ == Method::kBisection) return;

  keys_ = key_storage_.Reserve(length + kWindow);
  std::fill_n(keys_ + length, kWindow, std::numeric_limits<Key>::max());
  workers = workers.For(length);
  ParallelRanges(workers, length, kQueryBlock, [&](int64_t begin, int64_t end) {
    if (!table.sorter)
      return ToKeys(table.dtype, table.entries + begin, end - begin, keys_ + begin);
    for (; begin < end; begin += kQueryBlock) {
      ReadKeys(
          std::min(kQueryBlock, end - begin), [=](int64_t i) { return begin + i; }, keys_ + begin);
    }
  });
  if (method_ == Method::kDirectory) BuildDirectory(workers);
}

// Entry c of the directory is the number of keys in cells before c.
template <typename Int>
void TableSearch<Int>::BuildDirectory(Workers workers) {
  const int64_t length = table_.length, trimmed = length / kTrimmedShare;
  const int64_t last_negative = std::lower_bound(keys_, keys_ + length, 0) - keys_ - 1;
  const int64_t first_positive = std::upper_bound(keys_, keys_ + length, 0) - keys_;
  Key bounds[4];
  for (int i = 0;
       const int64_t at : {trimmed, last_negative - trimmed, first_positive + trimmed, length}) {
    bounds[i++] = keys_[std::clamp(at, trimmed, length - 1 - trimmed)];
  }
  std::sort(bounds, bounds + 4);  // an unsorted table must still give a monotone map
  const auto [low, gap_begin, gap_end, high] = bounds;
  const Unsigned<Key> span = Unsigned<Key>(gap_begin) - low + high - gap_end;
  cells_ = {low, gap_begin, gap_end, high, int(std::bit_width(span / uint64_t(length + 1)))};
  const int64_t cells = cells_(high) + 1;
  directory_ = directory_storage_.Reserve(cells);
  directory_[0] = 0;

  // Each chunk of keys fills the entries after its first key's cell, up to the next chunk's.
  const Chunks chunks{length, workers.Tasks(length / kQueryBlock)};
  std::vector<uint32_t> owned(chunks.count + 1, cells - 1);
  owned[0] = 0;
  for (int64_t i = 1; i < chunks.count; ++i) {
    owned[i] = std::max(owned[i - 1], cells_(keys_[chunks.Begin(i)]));
  }
  ParallelFor(workers, chunks.count, [&](int64_t chunk, int) {
    const Cells cell_of = cells_;
    const uint32_t first_cell = owned[chunk], count = owned[chunk + 1] - first_cell;
    uint32_t* const ends = directory_ + first_cell + 1;
    std::fill_n(ends, count, chunks.Begin(chunk));
    const int64_t end = chunks.Begin(chunk + 1);
    for (int64_t first = chunks.Begin(chunk); first < end; first += kQueryBlock) {
      const int64_t size = std::min(kQueryBlock, end - first);
      const Key* const keys = keys_ + first;
      uint32_t slots[kQueryBlock];
#pragma omp simd
      for (int64_t i = 0; i < size; ++i) slots[i] = cell_of(keys[i]) - first_cell;
#pragma GCC unroll 4
      for (int64_t i = 0; i < size; ++i) {
        if (slots[i] < count) ends[slots[i]] = first + i + 1;
      }
    }
    // An empty cell ends where the one before it does.
    using V = Vec<uint32_t>;
    V before{};
    uint32_t i = 0;
    for (; i + kLanes<uint32_t> <= count; i += kLanes<uint32_t>) {
      const V running = Scan(Load(ends + i), [](V a, V b) { return Max(a, b); });
      Store(ends + i, Max(running, before));
      before = Max(before, SplatLast(running));
    }
    for (uint32_t last = before[0]; i < count; ++i) ends[i] = last = std::max(last, ends[i]);
  });
}

// Reads and writes whole vectors.
template <typename Int>
void TableSearch<Int>::CompareAll(const Key* queries, int64_t count, Key* positions) const {
  int64_t first = 0;
  const auto run = [&]<int kVectors>(int64_t end) {
    for (; first + (kVectors - 1) * kLanes<Key> < end; first += kVectors * kLanes<Key>) {
      Vec<Key> query[kVectors], below[kVectors] = {};
      Unroll<kVectors>([&](auto j) { query[j] = Load(queries + first + j * kLanes<Key>); });
      for (int64_t i = 0; i < table_.length; ++i) {
        const Vec<Key> key = Splat(keys_[i]);
        Unroll<kVectors>([&](auto j) { below[j] -= query[j] > key; });
      }
      Unroll<kVectors>([&](auto j) { Store(positions + first + j * kLanes<Key>, below[j]); });
    }
  };
  run.template operator()<4>(count);
  run.template operator()<1>(count);
}

template <typename Int>
void TableSearch<Int>::LookUp(const Key* queries, int64_t count, Key* positions) const {
  const Cells cell_of = cells_;
  const Key* const keys = keys_;
  const uint32_t* const directory = directory_;
  uint32_t starts[kQueryBlock];
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) starts[i] = cell_of(queries[i]);
#pragma GCC unroll 4
  for (int64_t i = 0; i < count; ++i) starts[i] = directory[starts[i]];
  if (table_.length * int64_t{sizeof(Key)} > kCachedBytes) {
    for (int64_t i = 0; i < count; ++i) {
      __builtin_prefetch(keys + starts[i]);
      __builtin_prefetch(keys + starts[i] + kWindow - 1);
    }
  }
  uint64_t any_full = 0;
#pragma GCC unroll 2
  for (int64_t i = 0; i < count; ++i) {
    const uint64_t below =
        CountInWindow(queries[i], [&](int offset) { return Load(keys + starts[i] + offset); });
    positions[i] = starts[i] + below;
    any_full |= below;
  }
  static_assert(std::has_single_bit(unsigned{kWindow}));
  if (!(any_full & kWindow)) return;

  Key crowded[kQueryBlock + 1], answers[kQueryBlock];
  int32_t owners[kQueryBlock + 1];
  int64_t left = 0;
  for (int64_t i = 0; i < count; ++i) {
    crowded[left] = queries[i];
    owners[left] = i;
    left += positions[i] - starts[i] == kWindow;
  }
  Bisect(crowded, left, answers);
  for (int64_t i = 0; i < left; ++i) positions[owners[i]] = answers[i];
}

template <typename Int>
template <typename Position>
void TableSearch<Int>::Bisect(const Key* queries, int64_t count, Position* positions) const {
  Key probes[kQueryBlock];
  std::fill_n(positions, count, 0);
  // Each answer lies in [position, position + size].
  // Making keys of a whole window costs more than four steps if they are wide.
  const bool windowed = sizeof(Int) < 8 && !table_.sorter && table_.length >= kWindow;
  for (int64_t size = table_.length; size > (windowed ? kWindow : 0); size /= 2) {
    const Position step = size - size / 2;
    const auto probe = [=](int64_t i) { return positions[i] + step - 1; };
    if (method_ == Method::kDirectory) {
      for (int64_t i = 0; i < count; ++i) probes[i] = keys_[probe(i)];
    } else {
      ReadKeys(count, probe, probes);
    }
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) positions[i] += step & -Position(probes[i] < queries[i]);
  }
  if (!windowed) return;
  const KeyOrder<Int> order(table_.dtype, {});
  const Position last_start = table_.length - kWindow;
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) positions[i] = Min(positions[i], last_start);
  const auto finish = [=, entries = table_.entries, offsets = offsets_](auto keys_of) {
    for (int64_t i = 0; i < count; ++i) {
      const Int* const window = entries + (offsets ? offsets[i].entries : 0) + positions[i];
      positions[i] += CountInWindow(queries[i], [&](int offset) NUMR_INLINE_LAMBDA {
        return Widen<Key>(keys_of(Load<Int, kLanes<Key>>(window + offset)));
      });
    }
  };
  order.merges() ? finish([order](auto bits) { return order.Merged(bits); })
                 : finish([order](auto bits) { return order.Distinct(bits); });
}

template <typename Int>
void TableSearch<Int>::Search(const Int* queries, int64_t count, bool right, Output positions,
                              Workers workers) const {
  ParallelRanges(workers, count, kQueryBlock, [&](int64_t begin, int64_t end) {
    for (; begin < end; begin += kQueryBlock) {
      const int64_t size = std::min(kQueryBlock, end - begin);
      alignas(kCacheLineBytes) Key keys[kQueryBlock + kLanes<Key>],
          bounds[kQueryBlock + kLanes<Key>];
      ToKeys(table_.dtype, queries + begin, size, keys);
      // To pass its ties, a query becomes the next key up. The greatest key passes everything.
      constexpr Key kGreatest = std::numeric_limits<Key>::max();
      const Key step = right;
#pragma omp simd
      for (int64_t i = 0; i < size; ++i) bounds[i] = keys[i] + (keys[i] == kGreatest ? 0 : step);
      Store(bounds + size, Vec<Key>{});
      const auto write = [&]<typename Position>(const Position* found) {
        VisitIndex(positions.bytes, [&]<typename Index>() {
          Index* const out = positions.as<Index>() + begin;
          const Index past_all = right ? table_.length : 0;
#pragma omp simd
          for (int64_t i = 0; i < size; ++i) {
            out[i] = Max<Index>(found[i], past_all & -Index(keys[i] == kGreatest));
          }
        });
      };
      if (table_.length > kGreatest) {
        int64_t found[kQueryBlock];
        Bisect(bounds, size, found);
        write(found);
        continue;
      }
      alignas(kCacheLineBytes) Key found[kQueryBlock];
      method_ == Method::kCompareAll  ? CompareAll(bounds, size, found)
      : method_ == Method::kDirectory ? LookUp(bounds, size, found)
                                      : Bisect(bounds, size, found);
      write(found);
    }
  });
}

template class TableSearch<int8_t>;
template class TableSearch<int16_t>;
template class TableSearch<int32_t>;
template class TableSearch<int64_t>;

}  // namespace numr
