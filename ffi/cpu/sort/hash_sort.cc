// A counting sort for few values that lie far apart. Each worker counts bit patterns in a hash
// table of its own; the tables' entries are sorted, and each is written out as a run.
#include "cpu/sort/hash_sort.h"

#include <atomic>
#include <numeric>
#include <vector>

#include "common/hash.h"
#include "cpu/memory.h"
#include "cpu/sort/common_key.h"
#include "cpu/sort/key_codec.h"
#include "cpu/sort/ties.h"

namespace numr {
namespace {

// The first blocks decide whether to go on, and must be a small part of the row.
constexpr int64_t kBlock = 512;
constexpr int64_t kShortestRow = 16 * kBlock;
// Tables stay in the L2 cache, and small beside the row.
constexpr int64_t kMostDistinct = 16384;
constexpr int64_t kElementsPerDistinct = 16;
constexpr int kLuckyRepeats = 3;  // that a sample may lack by chance
// A collision costs a mispredicted branch, so a table grows to this sparseness if it may.
constexpr int64_t kSlotsPerEntry = 16;
constexpr int kLongestProbe = 64;  // only values made to collide come near it

template <typename Bits>
class alignas(kCacheLineBytes) Counter {
 public:
  struct Slot {
    Bits bits;
    uint32_t count;  // 0 in an empty slot
  };

  Counter(int64_t most_slots, std::optional<Signed<Bits>> common)
      : most_slots_(most_slots), common_(common) {}

  int64_t hashed() const { return hashed_; }
  const std::vector<Slot>& slots() const { return slots_; }

  // Among n draws from `most` equally likely values, about n^2 / (2 most + n) are repeats.
  bool SeemsToExceed(int64_t most) const {
    const double n = hashed_, repeats = hashed_ - distinct_;
    return distinct_ > most || (repeats + kLuckyRepeats) * (2 * most + n) < n * n;
  }

  // Takes up to kBlock elements. Returns false if the table is no longer usable.
  bool Add(const Bits* elements, int64_t count) {
    const int64_t wanted = std::clamp(kSlotsPerEntry * distinct_, 4 * kBlock, most_slots_);
    if (std::ssize(slots_) < wanted && !Grow(wanted)) return false;
    Signed<Bits> others[kBlock + kLanes<Bits>];
    if (common_ && count == kBlock) {
      Signed<Bits>* end = others;
      const Vec<Signed<Bits>> common = Splat(*common_);
      for (int64_t i = 0; i < kBlock; i += kLanes<Bits>) {
        const auto v = Vec<Signed<Bits>>(Load(elements + i));
        end = Compress(v, NonzeroBits(v ^ common), end);
      }
      elements = reinterpret_cast<Bits*>(others), count = end - others;
      if (count < kBlock && !Insert({Bits(*common_), uint32_t(kBlock - count)})) return false;
    }
    hashed_ += count;
    const int shift = shift_;
    Slot* const slots = slots_.data();
    uint32_t homes[kBlock];
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) homes[i] = Hash(elements[i]) >> shift;
#pragma GCC unroll 4
    for (int64_t i = 0; i < count; ++i) {
      Slot& slot = slots[homes[i]];
      if (slot.bits == elements[i]) [[likely]] {
        ++slot.count;  // if this claims an empty slot for zero, distinct_ is merely one short
      } else if (!Insert({elements[i], 1})) {
        return false;
      }
    }
    return true;
  }

 private:
  bool Insert(Slot entry) {
    size_t at = Hash(entry.bits) >> shift_;
    for (int probe = 0; probe < kLongestProbe; ++probe, at = (at + 1) & (slots_.size() - 1)) {
      Slot& slot = slots_[at];
      if (slot.count != 0 && slot.bits != entry.bits) continue;
      distinct_ += slot.count == 0;
      slot = {entry.bits, slot.count + entry.count};
      return true;
    }
    return false;
  }

  bool Grow(uint64_t wanted) {
    std::vector<Slot> old(std::bit_ceil(wanted));
    old.swap(slots_);
    shift_ = 32 - std::countr_zero(slots_.size());
    distinct_ = 0;
    return std::ranges::all_of(old, [&](Slot slot) { return slot.count == 0 || Insert(slot); });
  }

  int64_t most_slots_;
  std::optional<Signed<Bits>> common_;  // which is counted apart
  std::vector<Slot> slots_;
  int shift_ = 0;
  int64_t distinct_ = 0, hashed_ = 0;
};

template <typename Bits>
bool SortAs(const SortProblem& problem, Workers workers) {
  const Bits* const row = problem.input.as<Bits>();
  const int64_t length = problem.shape.length;
  const int64_t most = std::min(kMostDistinct, length / (kElementsPerDistinct * workers.count()));
  const int64_t most_slots = std::max<int64_t>(std::bit_floor(uint64_t(8 * most)), 4 * kBlock);
  const auto common = CommonKey(problem.input.as<Signed<Bits>>(), 0);
  std::vector<Counter<Bits>> counters(workers.count(), Counter<Bits>(most_slots, common));
  int64_t start = 0;  // no thread is woken until the values have had a chance to repeat
  for (; counters[0].hashed() < kBlock && start < kShortestRow; start += kBlock) {
    if (!counters[0].Add(row + start, kBlock) || counters[0].SeemsToExceed(most)) return false;
  }

  std::atomic<bool> usable = true;
  const Chunks chunks{length - start, workers.Tasks(length / kShortestRow)};
  ParallelFor(workers, chunks.count, [&](int64_t chunk, int worker) {
    Counter<Bits>& counter = counters[worker];
    const int64_t end = start + chunks.Begin(chunk + 1);
    for (int64_t at = start + chunks.Begin(chunk); at < end && usable; at += kBlock) {
      if (!counter.Add(row + at, std::min(kBlock, end - at)) || counter.SeemsToExceed(most))
        usable = false;
    }
  });
  if (!usable) return false;

  std::vector<Bits> values;
  std::vector<uint32_t> counts;
  for (const Counter<Bits>& counter : counters) {
    for (const auto [bits, count] : counter.slots()) {
      if (count) values.push_back(bits), counts.push_back(count);
    }
  }
  const int64_t runs = values.size();
  const Input distinct = Input::Of(values.data());
  std::vector<int32_t> order(runs);
  Sort({problem.dtype, problem.order, {1, runs, 1}, runs, distinct, {}, Output::Of(order.data())},
       workers);
  std::vector<int64_t> ends(runs);
  std::transform_inclusive_scan(order.begin(), order.end(), ends.begin(), std::plus<>(),
                                [&](int32_t run) -> int64_t { return counts[run]; });
  Bits* const out = problem.values.as<Bits>();
  ParallelRanges(workers.For(length), problem.keep, kShortestRow, [&](int64_t begin, int64_t end) {
    for (int64_t run = std::ranges::upper_bound(ends, begin) - ends.begin(); begin < end; ++run) {
      const int64_t stop = std::min(ends[run], end);
      std::fill(out + begin, out + stop, values[order[run]]);
      begin = stop;
    }
  });
  RestoreTiedBits(problem, KeyCodec(problem.dtype, problem.order, Survey::Of(distinct, runs)),
                  workers);
  return true;
}

}  // namespace

bool SortIfRepetitive(const SortProblem& problem, Workers workers) {
  const int64_t length = problem.shape.length;
  if (problem.indices || problem.dtype.bytes < 4 || length < kShortestRow ||
      length > std::numeric_limits<uint32_t>::max()) {
    return false;
  }
  workers = workers.For(2 * length);
  return problem.dtype.bytes == 4 ? SortAs<uint32_t>(problem, workers)
                                  : SortAs<uint64_t>(problem, workers);
}

}  // namespace numr
