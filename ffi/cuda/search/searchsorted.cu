// Where a table has many queries, a block or a warp copies it to shared memory as a binary tree in
// breadth-first order, whose upper levels have no bank conflicts. If it is a little too long, the
// tree holds every second or fourth key, and the last steps read the table. Beyond that, the
// tree holds the top of an index in which each level has every eighth key of the one below, so that
// one sector of memory serves three steps of the search. Other queries bisect the table where it
// lies.
#include "common/key_order.h"
#include "cuda/indexing.cuh"
#include "cuda/search/searchsorted.cuh"

namespace numr {
namespace {

constexpr int kFanBits = 3, kFan = 1 << kFanBits;
constexpr int kMostBlockDepth = 12, kMostWarpDepth = 8;  // leave room for a full set of blocks
constexpr int kMostSkipped = 2;  // each reads the table, so more cost more than a node of the index
constexpr int kMostLevels = 10;
constexpr int kItems = 4;                       // searches in flight on a thread
constexpr int64_t kLeastTreeQueries = 1 << 18;  // fewer do not fill the GPU once cut into spans
constexpr int64_t kLeastTreeRun = 3 * kWarp;    // queries to a table, to repay a warp's set-up

template <typename Key>
NUMR_DEVICE bool GoesAfter(Key query, Key entry, bool right) {
  return entry < query || (right && entry == query);
}

template <typename Int>
struct Search {
  using Key = WideKey<Int>;

  class Table {
   public:
    NUMR_DEVICE Table(const Search& search, const DeviceBroadcast<>::Items& items)
        : search_(search),
          entries_(search.p.table.template as<Int>() + items.of[0] * search.p.table_length),
          sorter_(search.p.sorter + items.of[2] * search.p.sorted_length),
          number_(items.of[0]),
          last_((search.distinct.lengths
                     ? std::min(LoadIndex(search.distinct.lengths, number_), search.p.sorted_length)
                     : search.p.sorted_length) -
                1) {}

    NUMR_DEVICE int64_t length() const { return last_ + 1; }

    NUMR_DEVICE Key operator[](int64_t i) const {
      i = std::min(i, last_);
      if (sorter_) {
        const int64_t picked = LoadIndex(sorter_, i), length = search_.p.table_length;
        i = std::clamp<int64_t>(picked < 0 ? picked + length : picked, 0, length - 1);
      }
      return search_.order(entries_[i]);
    }

    // How many of the kFan entries from `first` on lie below `bound`.
    NUMR_DEVICE int CountBelow(int64_t first, Key bound) const {
      using Node = Pack<Int, kFan>;
      int below = 0;
      if (!sorter_ && first + kFan <= length() &&
          reinterpret_cast<uintptr_t>(entries_) % alignof(Node) == 0) {
        const Node node = *reinterpret_cast<const Node*>(entries_ + first);
        Int left[kFan];  // bisected in registers: most entries then need no key
        for (int j = 0; j < kFan; ++j) left[j] = node.at[j];
#pragma unroll
        for (int step = kFan / 2; step > 0; step /= 2) {
          const bool passes = search_.order(left[step - 1]) < bound;
          for (int j = 0; j + 1 < step; ++j) left[j] = passes ? left[j + step] : left[j];
          below += passes ? step : 0;
        }
      } else {
        for (int step = kFan / 2; step > 0; step /= 2)
          below += (*this)[first + below + step - 1] < bound ? step : 0;
      }
      return below;
    }

    NUMR_DEVICE void Report(int64_t item, int64_t position) const {
      if (search_.p.positions) StoreIndex(search_.p.positions, item, position);
      const DistinctSearch& d = search_.distinct;
      if (!d.first_queries || position >= d.listed) return;
      const auto lower = [&](auto* first) {
        const std::remove_pointer_t<decltype(first)> query = item - number_ * d.queries;
        if (query < __ldcg(first)) atomicMin(first, query);
      };
      const Output first = d.first_queries + (number_ * d.listed + position);
      first.bytes == 4 ? lower(first.as<Atomic<int32_t>>()) : lower(first.as<Atomic<int64_t>>());
    }

   private:
    const Search& search_;
    const Int* entries_;
    Input sorter_;
    int64_t number_, last_;
  };

  SearchProblem p;
  DistinctSearch distinct;
  KeyOrder<Int> order;
  DeviceBroadcast<> batch;
};

template <typename Int>
struct Bisect {
  static constexpr int kEach = 1;

  NUMR_DEVICE void operator()(int64_t item) const {
    const auto items = search.batch(item);
    const typename Search<Int>::Table table(search, items);
    const auto query = search.order(search.p.queries.template as<Int>()[items.of[1]]);
    int64_t low = 0;
    for (uint64_t count = table.length(); count > 0; count /= 2) {
      if (GoesAfter<WideKey<Int>>(query, table[low + count / 2], search.p.right))
        low += count - count / 2;
    }
    table.Report(item, low);
  }

  Search<Int> search;
};

// Bisect for the usual call, which has no sorter and counts in 32 bits. It is three times as fast.
template <typename Int>
__global__ void __launch_bounds__(kBlock)
    BisectPlainly(SearchProblem p, KeyOrder<Int> order,
                  const __grid_constant__ DeviceBroadcast<int32_t> batch, int count) {
  const int first = blockIdx.x * kItems * kBlock + threadIdx.x;
  const Int* tables[kItems];
  Int queries[kItems];
  uint32_t found[kItems] = {};
#pragma unroll
  for (int j = 0; j < kItems; ++j) {
    const auto items = batch(min(first + j * kBlock, count - 1));
    tables[j] = p.table.as<Int>() + int64_t{items.of[0]} * int(p.table_length);
    queries[j] = p.queries.as<Int>()[items.of[1]];
  }
  const auto bisect = [&](auto key_of) {
    for (Int& query : queries) query = key_of(query);
    for (uint32_t left = p.table_length; left > 0; left /= 2) {
      Int entries[kItems];
#pragma unroll
      for (int j = 0; j < kItems; ++j) entries[j] = tables[j][found[j] + left / 2];
#pragma unroll
      for (int j = 0; j < kItems; ++j) {
        if (GoesAfter(queries[j], key_of(entries[j]), p.right)) found[j] += left - left / 2;
      }
    }
  };
  order.merges() ? bisect([&](Int x) { return order.Merged(x); })
                 : bisect([&](Int x) { return order.Distinct(x); });
#pragma unroll
  for (int j = 0; j < kItems; ++j) {
    if (first + j * kBlock < count) StoreIndex(p.positions, first + j * kBlock, found[j]);
  }
}

template <typename Int>
void BisectAll(const Search<Int>& search, const Broadcast& batch, const Workers& workers) {
  const SearchProblem& p = search.p;
  if (p.sorter || search.distinct.lengths || std::max(batch.size(), p.table_length) >> 30)
    return ForEach(workers, batch.size(), Bisect<Int>{search});
  workers.Launch(BisectPlainly<Int>, {CeilDiv(batch.size(), kItems * kBlock)}, p, search.order,
                 batch, batch.size());
}

// Entry i of level l is the table's entry (i + 1) * kFan^l - 1. Level 0 is the table itself.
struct Levels {
  explicit Levels(int64_t length) : sizes{length} {
    skipped = std::max(CeilLog2(length) - kMostBlockDepth, 0);
    if (skipped > kMostSkipped) skipped = 0;
    while (sizes[top] > 1 << (kMostBlockDepth + skipped)) {
      if (++top == kMostLevels) throw Declined{"the table is too long"};
      sizes[top] = CeilDiv(sizes[top - 1], kFan);
      starts[top] = total;
      total += RoundUp(sizes[top], kFan);
    }
    depth = CeilLog2(sizes[top]) - skipped;
  }

  int top = 0, depth;  // of the tree, which leaves out the top level's last entry
  int skipped;         // without an index, the steps that are left to take in the table itself
  int64_t sizes[kMostLevels], starts[kMostLevels] = {}, total = 0;
};

template <typename Int>
struct BuildIndex {
  static constexpr int kEach = 2;

  NUMR_DEVICE void operator()(int64_t i) const {
    const auto [table, entry] = total.Divide(i);
    int level = 1;
    while (level < levels.top && entry >= levels.starts[level + 1]) ++level;
    const int64_t position = ((entry - levels.starts[level] + 1) << level * kFanBits) - 1;
    index[i] = typename Search<Int>::Table(search, search.batch(table * run))[position];
  }

  Search<Int> search;
  Levels levels;
  Divisor<> total;
  int64_t run;
  WideKey<Int>* index;
};

struct Sharing {
  int64_t tables, run, span_size;
  Divisor<> spans;
};

// A warp or a block, kTeam threads, takes each span of queries.
template <typename Int, int kTeam, bool kIndexed>
__global__ void __launch_bounds__(kBlock)
    SearchTrees(const __grid_constant__ Search<Int> search, const __grid_constant__ Levels levels,
                const WideKey<Int>* index, Sharing sharing) {
  using Key = WideKey<Int>;
  const int member = threadIdx.x % kTeam, leaves = 1 << levels.depth;
  const auto [number, span] = sharing.spans.Divide(GridThread() / kTeam);
  if (number >= sharing.tables) return;
  const int64_t first_item = number * sharing.run + span * sharing.span_size;
  const auto items = search.batch(first_item);
  const typename Search<Int>::Table table(search, items);
  index += number * levels.total;

  const Int* const queries = search.p.queries.template as<Int>() + items.of[1];
  const int count = std::min(sharing.span_size, sharing.run - span * sharing.span_size);
  Int bits[kItems] = {};  // loaded one round ahead
  const auto load = [&](int first) {
#pragma unroll
    for (int j = 0; j < kItems; ++j) {
      if (first + j * kTeam < count) bits[j] = queries[first + j * kTeam];
    }
  };
  load(member);

  Key* const tree = DynamicShared<Key>() + threadIdx.x / kTeam * leaves;
  for (int i = member; i < leaves - 1; i += kTeam) {
    tree[(leaves + i + 1) >> __ffs(i + 1)] =
        kIndexed ? index[levels.starts[levels.top] + std::min<int>(i, levels.sizes[levels.top] - 1)]
                 : table[((i + 1) << levels.skipped) - 1];
  }
  const Key last = table[table.length() - 1];
  kTeam == kWarp ? __syncwarp() : __syncthreads();

  using Position = std::conditional_t<kIndexed, int64_t, int>;
  const Position length = table.length();
  const bool plain = !search.distinct.first_queries && search.p.positions.bytes == 4;
  for (int first = member; first < count; first += kItems * kTeam) {
    Key bounds[kItems];  // a query goes after the entries below its bound, unless it is past all
    Position least[kItems], found[kItems];
    int nodes[kItems];
    const auto prepare = [&](auto key_of) {
#pragma unroll
      for (int j = 0; j < kItems; ++j) {
        const Key query = key_of(bits[j]);
        bounds[j] = Unsigned<Key>(query) + search.p.right;
        least[j] = bounds[j] > last || bounds[j] < query ? length : 0, nodes[j] = 1;
      }
    };
    search.order.merges() ? prepare([&](Int x) { return search.order.Merged(x); })
                          : prepare([&](Int x) { return search.order.Distinct(x); });
    load(first + kItems * kTeam);
#pragma unroll 2
    for (int step = 0; step < levels.depth; ++step) {
#pragma unroll
      for (int j = 0; j < kItems; ++j) nodes[j] = 2 * nodes[j] + (tree[nodes[j]] < bounds[j]);
    }
#pragma unroll
    for (int j = 0; j < kItems; ++j) found[j] = nodes[j] - leaves;
    if constexpr (kIndexed) {
      for (int level = levels.top - 1; level > 0; --level) {
#pragma unroll
        for (int j = 0; j < kItems; ++j) {
          found[j] = std::min(found[j], levels.sizes[level + 1] - 1) * kFan;
          const auto node =
              *reinterpret_cast<const Pack<Key, kFan>*>(index + levels.starts[level] + found[j]);
          int below = 0;
          for (const Key entry : node.at) below += entry < bounds[j];
          found[j] += below;
        }
      }
#pragma unroll
      for (int j = 0; j < kItems; ++j)
        found[j] = found[j] * kFan + table.CountBelow(found[j] * kFan, bounds[j]);
    } else if constexpr (kTeam == kBlock) {
      for (int bit = levels.skipped - 1; bit >= 0; --bit) {
#pragma unroll
        for (int j = 0; j < kItems; ++j)
          found[j] = 2 * found[j] + (table[((2 * found[j] + 1) << bit) - 1] < bounds[j]);
      }
    }
    const auto report = [&](auto store) {
#pragma unroll
      for (int j = 0; j < kItems; ++j) {
        if (first + j * kTeam < count)
          store(first + j * kTeam, min(max(found[j], least[j]), length));
      }
    };
    int32_t* const positions = search.p.positions.template as<int32_t>() + first_item;
    plain ? report([&](int i, Position position) { positions[i] = position; })
          : report([&](int i, Position position) { table.Report(first_item + i, position); });
  }
}

template <typename Int>
void SearchAs(const Search<Int>& search, const Broadcast& batch, const Workers& workers) {
  using Key = WideKey<Int>;
  const int64_t length = search.p.sorted_length, run = batch.Run(1), tables = batch.size() / run;
  const Levels levels(length);
  // Preparing must cost less than it saves, and the index take less memory than the queries.
  if (length == 0 || batch.size() < kLeastTreeQueries || run < kLeastTreeRun ||
      run < levels.sizes[levels.top] >> (levels.skipped + 1) || run < levels.total) {
    return BisectAll(search, batch, workers);
  }
  const Workers::Scope scope(workers);
  Key* const index = workers.Take<Key>(tables * levels.total);
  ForEach(workers, tables * levels.total,
          BuildIndex<Int>{search, levels, levels.total, run, index});
  const int team = levels.depth <= kMostWarpDepth && run < 2 * kItems * kBlock ? kWarp : kBlock;
  const Spans spans(tables, run, std::max(4 * kResidentThreads / team, batch.size() >> 20),
                    std::max(kItems * team, 1 << levels.depth));
  workers.Launch(levels.top       ? SearchTrees<Int, kBlock, true>
                 : team == kBlock ? SearchTrees<Int, kBlock, false>
                                  : SearchTrees<Int, kWarp, false>,
                 {CeilDiv(tables * spans.count * team, kBlock), kBlock,
                  kBlock / team * int64_t{sizeof(Key)} << levels.depth},
                 search, levels, index, {tables, run, spans.size, spans.count});
}

}  // namespace

void SearchSorted(const SearchProblem& problem, const DistinctSearch& distinct,
                  const Broadcast& batch, const Workers& workers) {
  if (batch.size() == 0) return;
  VisitWidth(problem.dtype.bytes, [&]<typename Bits>() {
    SearchAs<Signed<Bits>>({problem, distinct, {problem.dtype, {}}, batch}, batch, workers);
  });
}

void SearchSorted(const SearchProblem& problem, const Broadcast& batch, const Workers& workers) {
  SearchSorted(problem, {}, batch, workers);
}

}  // namespace numr
