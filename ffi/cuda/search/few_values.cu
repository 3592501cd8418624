// A long row with few distinct values, in one read. Each block counts bit patterns in a hash table
// in shared memory, and then adds those to one table for all. A second launch ranks its entries by
// comparing all pairs. Either gives up, and leaves the row to the sort, if there are too many
// values or if two patterns tie, since only a stable sort knows which came first.
#include "common/hash.h"
#include "cuda/search/unique.cuh"

namespace numr {
namespace {

constexpr int kSlotBits = 13, kSlots = 1 << kSlotBits;  // as many as fit in shared memory
constexpr int kMostValues = kSlots / 2;
constexpr int kLongestProbe = 64;  // which a table that is half full hardly ever needs
constexpr int kThreads = 1024, kItems = 4;
constexpr int64_t kShortestRow = 1 << 21;  // whose sort takes much longer than a failed attempt

// It starts as zeros. A zero marks an empty slot, so that pattern has a count after the others.
template <typename Bits>
struct Counts {
  NUMR_DEVICE static int Home(Bits bits) { return Hash(bits) >> (32 - kSlotBits); }

  // Returns false unless the pattern has a slot. No thread may be inserting.
  NUMR_DEVICE bool Increment(Bits bits) {
    int slot = bits ? Home(bits) : kSlots;
    for (Bits held; (held = patterns[slot]) != bits; slot = (slot + 1) % kSlots) {
      if (held == 0) return false;
    }
    atomicAdd(counts + slot, 1);
    return true;
  }

  // Returns false if the table is too full. Calls claimed(number, slot) if the pattern is new.
  template <typename Claimed>
  NUMR_DEVICE bool Insert(Bits bits, uint32_t count, Claimed claimed) {
    int slot = bits ? Home(bits) : kSlots;
    for (int probe = 0; probe < kLongestProbe; ++probe, slot = (slot + 1) % kSlots) {
      const Bits held = atomicCAS(patterns + slot, 0, bits);
      if (held != 0 && held != bits) continue;
      if (atomicAdd(counts + slot, count) > 0) return true;
      const uint32_t number = atomicAdd(&size, 1);
      if (number < kMostValues) claimed(number, slot);
      return number < kMostValues;
    }
    return false;
  }

  Bits patterns[kSlots + 1];
  uint32_t counts[kSlots + 1], size;
};

template <typename Bits>
struct Totals {
  Counts<Bits> table;
  Bits values[kMostValues];  // in no order
  uint16_t slots[kMostValues];
  uint32_t failed;
};

template <typename Bits>
__global__ void __launch_bounds__(kThreads)
    CountPatterns(const Bits* row, int64_t length, int64_t span_size, Totals<Bits>* totals) {
  Counts<Bits>& own = *DynamicShared<Counts<Bits>>();
  for (int i = threadIdx.x; i <= kSlots; i += kThreads) own.patterns[i] = own.counts[i] = 0;
  if (threadIdx.x == 0) own.size = 0;
  __syncthreads();
  row += blockIdx.x * span_size + threadIdx.x;
  const int count = std::min(span_size, length - blockIdx.x * span_size);
  bool failed = false;
  for (int done = 0; done < count && !failed; done += kItems * kThreads) {
    const auto exists = [&](int j) { return done + j * kThreads + int(threadIdx.x) < count; };
    Bits items[kItems];
#pragma unroll
    for (int j = 0; j < kItems; ++j) items[j] = exists(j) ? row[done + j * kThreads] : 0;
    uint32_t missing = 0;
#pragma unroll
    for (int j = 0; j < kItems; ++j) missing |= (exists(j) && !own.Increment(items[j])) << j;
    if (!__syncthreads_or(missing)) continue;
#pragma unroll
    for (int j = 0; j < kItems; ++j) {
      if (missing >> j & 1 && !failed) failed = !own.Insert(items[j], 1, [](int, int) {});
    }
    failed = __syncthreads_or(failed);
  }
  for (int i = threadIdx.x; i <= kSlots && !failed; i += kThreads) {
    if (own.counts[i] == 0) continue;
    failed = __ldcg(&totals->failed) ||
             !totals->table.Insert(own.patterns[i], own.counts[i], [&](int number, int slot) {
               totals->values[number] = own.patterns[i], totals->slots[number] = slot;
             });
  }
  if (failed) totals->failed = 1;
}

// A warp ranks each value, and all of them pad.
template <typename Bits, typename Key>
__global__ void __launch_bounds__(kBlock)
    RankPatterns(Totals<Bits>* totals, KeyOrder<Key> order, bool nans_differ, Listing listing,
                 Output distinct) {
  if (Ballot(totals->failed)) return;
  const int size = totals->table.size, number = GridThread() / kWarp;
  const Key value = totals->values[number], key = order(value);
  Key least = totals->values[0];
  int rank = 0, ties = nans_differ && key == order.nan();
  for (int i = Lane(); i < size; i += kWarp) {
    const Key other = totals->values[i];
    rank += order(other) < key, ties += order(other) == key;
    if (order(other) < order(least)) least = other;
  }
  rank = TeamSum(rank), ties = TeamSum(ties);
  least = FromLane(least, __ffs(Ballot(Key(~order(least)) == WarpMax(Key(~order(least))))) - 1);
  if (number < size && Lane() == 0) {
    listing.Put(rank, value, totals->table.counts[totals->slots[number]]);
    if (ties > 1) totals->failed = 1;
  }
  if (GridThread() == 0) StoreIndex(distinct, 0, size);
  for (int64_t i = size + GridThread(); i < listing.padded(); i += kMostValues * kWarp)
    listing.Pad(i, least);
}

template <typename Key>
Condition ListAs(const UniqueProblem& p, const Listing& listing, const Workers& workers) {
  using Bits = Atomic<Key>;
  static_assert(sizeof(Counts<Bits>) <= kPortableSharedBytes);
  auto* const totals = workers.TakeZeros<Totals<Bits>>(1);
  const Spans spans(1, p.length, kResidentThreads / kThreads, kItems * kThreads);
  workers.Launch(CountPatterns<Bits>, {spans.count, kThreads, sizeof(Counts<Bits>)},
                 p.input.as<Bits>(), p.length, spans.size, totals);
  workers.Launch(RankPatterns<Bits, Key>, {kMostValues * kWarp / kBlock}, totals, {p.dtype, {}},
                 p.dtype.is_float() && !p.equal_nan, listing, p.distinct);
  return {&totals->failed};
}

}  // namespace

Condition ListFewValues(const UniqueProblem& p, const Listing& listing, const Workers& workers) {
  // A `size` that the caller chose says how many values to expect. Narrow ones sort in a pass or
  // two.
  if (p.rows > 1 || p.length < kShortestRow || p.length >> 32 || p.dtype.bytes < 4 ||
      (p.pad && p.size > kMostValues)) {
    return {};
  }
  return (p.dtype.bytes == 4 ? ListAs<int32_t> : ListAs<int64_t>)(p, listing, workers);
}

}  // namespace numr
