// Finds the kth best key digit by digit, from histograms of the elements that match its digits so
// far. Then collects those that beat it, and the first few that tie with it, in input order.
//
// A block that has a whole row does all that in one launch. Several blocks that share a row add
// their histograms in memory, so each stage is a launch; it starts by replaying the earlier
// choices.
#include <cub/block/block_scan.cuh>

#include "cuda/sort/sort.cuh"

namespace numr {
namespace {

template <typename Key>
constexpr int kItems = sizeof(Key) < 4 ? 16 : 8;  // consecutive, on each thread
// Costs a block as much as the further launches would.
constexpr int64_t kLongestUnshared = 1 << 15;

// Wide digits save a pass, but take longer to clear and scan.
constexpr int kNarrowDigit = 8, kWideDigit = 11;
constexpr int64_t kLongestForNarrowDigits = 8192;

// With many short rows, what each warp spends on a pass whatever its length is most of the work.
constexpr int kNarrowBlock = 2 * kWarp;
constexpr int64_t kManyRows = 2048;

// Counts of elements that beat the threshold, in the low half, and that tie with it.
using Tally = uint64_t;

template <typename Key>
struct Plan {
  Selection selection;
  Merit<Key> merit_of;
  int64_t length;  // to read in each row
  int digit_bits, passes;
  SpanOrder spans;
  int64_t span_size;
  uint32_t* histograms;  // [row][pass][digit]; null if each block has a whole row
  Tally* tallies;        // [row][span]
};

// Merits with the sign bit flipped, so that their digits ascend with them.
template <typename Key>
using Score = Unsigned<WideKey<Key>>;
template <typename Key>
constexpr Score<Key> kSign = Score<Key>{1} << (kBitsOf<Key> - 1);

template <typename Key>
struct Items {
  Score<Key> scores[kItems<Key>];
  uint32_t exist;  // a bit for each
  int32_t first_position;
};

// Calls visit(items) on every thread, for each chunk of the block's span in turn.
template <int kThreads, typename Key, typename Visit>
NUMR_DEVICE void ForEachChunk(const Plan<Key>& plan, SpanOrder::Place place, Visit visit) {
  constexpr int kEach = kItems<Key>;
  const auto& [problem, groups, ranks] = plan.selection;
  const int64_t step = problem.shape.inner;
  const Key* const row = problem.input.template as<Key>() + place.Start(problem.shape);
  const int32_t* const numbers =
      groups.numbers + place.Start(problem.shape.WithLength(groups.count));
  const int64_t begin = place.span * plan.span_size,
                end = std::min(begin + plan.span_size, plan.length);
  // Starting a little early aligns the loads of a row that is not aligned itself.
  const int early =
      groups.numbers || step > 1 ? 0 : reinterpret_cast<uintptr_t>(row) % kPackBytes / sizeof(Key);
  for (int64_t chunk = begin - early; chunk < end; chunk += kEach * kThreads) {
    int64_t first = chunk + threadIdx.x * kEach, count = end - first;
    const int skipped = std::max<int64_t>(begin - first, 0);
    if (groups.numbers && count > 0) {
      first = int64_t{numbers[(first >> groups.bits) * step]} << groups.bits |
              (first & ((1 << groups.bits) - 1));
      count = problem.shape.length - first;
    }
    Items<Key> items{{},
                     ((1u << std::clamp<int64_t>(count, 0, kEach)) - 1) >> skipped << skipped,
                     int32_t(first)};
    const Key* const from = row + first * step;
    Pack<Key, kEach> bits{};
    if (items.exist == (1u << kEach) - 1 && step == 1 &&
        reinterpret_cast<uintptr_t>(from) % kPackBytes == 0) {
      bits = *reinterpret_cast<const Pack<Key, kEach>*>(from);
    } else if (items.exist) {
#pragma unroll
      for (int j = 0; j < kEach; ++j) {
        if (items.exist >> j & 1) bits.at[j] = from[j * step];
      }
    }
#pragma unroll
    for (int j = 0; j < kEach; ++j)
      items.scores[j] = Score<Key>(plan.merit_of(bits.at[j])) + kSign<Key>;
    visit(items);
  }
}

template <int kThreads>
using Scan = cub::BlockScan<uint32_t, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;

// The kth best lies in [least, most], and is number `quota` among the scores that do.
template <typename Key>
struct Threshold {
  Score<Key> least, most;
  uint32_t quota;
};

// Returns false if the stage ends before the threshold is known.
template <int kThreads, typename Key>
NUMR_DEVICE bool FindThreshold(const Plan<Key>& plan, SpanOrder::Place place, int stage,
                               Threshold<Key>& t) {
  __shared__ typename Scan<kThreads>::TempStorage scan;
  __shared__ uint32_t counts[1 << kWideDigit];  // the best digit first
  __shared__ struct {
    uint32_t digit, before, count;
  } choice;
  const int digits = 1 << plan.digit_bits, owned = digits / kThreads;
  t = {0, 2 * kSign<Key> - 1, uint32_t(plan.selection.problem.keep)};
  for (int pass = 0; pass < plan.passes; ++pass) {
    const int shift = max(kBitsOf<Key> - (pass + 1) * plan.digit_bits, 0);
    uint32_t* const totals = plan.histograms + (place.row * plan.passes + pass) * digits;
    const bool replays = plan.histograms && pass < stage;
    for (int i = threadIdx.x; i < digits; i += kThreads) counts[i] = replays ? totals[i] : 0;
    __syncthreads();
    if (!replays) {
      ForEachChunk<kThreads>(plan, place, [&](const Items<Key>& items) {
        if (pass == 0 && items.exist == (1u << kItems<Key>)-1) {
          for (const Score<Key> score : items.scores)
            atomicAdd(&counts[(t.most - score) >> shift], 1);
          return;
        }
        uint32_t matching = 0;
#pragma unroll
        for (int j = 0; j < kItems<Key>; ++j) {
          if (t.most - items.scores[j] <= t.most - t.least) matching |= 1u << j;
        }
        if (!(matching &= items.exist)) return;
#pragma unroll
        for (int j = 0; j < kItems<Key>; ++j) {
          if (matching >> j & 1) atomicAdd(&counts[(t.most - items.scores[j]) >> shift], 1);
        }
      });
      __syncthreads();
      if (plan.histograms) {
        for (int i = threadIdx.x; i < digits; i += kThreads) {
          if (counts[i]) atomicAdd(&totals[i], counts[i]);
        }
        return false;
      }
    }
    uint32_t digit = threadIdx.x * owned, sum = 0, before;
    for (int j = 0; j < owned; ++j)
      sum += counts[digit + ((j + Lane() / 4) & (owned - 1))];  // in turn over the banks
    Scan<kThreads>(scan).ExclusiveSum(sum, before);
    if (before < t.quota && t.quota <= before + sum) {
      while (before + counts[digit] < t.quota) before += counts[digit++];
      choice = {digit, before, counts[digit]};
    }
    __syncthreads();
    t.most -= Score<Key>{choice.digit} << shift, t.quota -= choice.before;
    t.least = t.most >> shift << shift;
    if (choice.count == t.quota) break;  // all of them are wanted
  }
  return !plan.histograms || stage >= plan.passes;
}

template <int kThreads, typename Key>
NUMR_DEVICE void SelectInSpan(const Plan<Key>& plan, int stage) {
  __shared__ typename Scan<kThreads>::TempStorage scans[2];  // used in turn, which saves a barrier
  __shared__ Score<Key> kept_scores[kMostRanked];
  __shared__ int32_t kept_positions[kMostRanked];
  const auto place = plan.spans(blockIdx.x);
  Threshold<Key> t;
  if (!FindThreshold<kThreads>(plan, place, stage, t)) return;

  struct Marks {
    uint32_t better, tying;
  };
  const auto mark = [&](const Items<Key>& items) {
    uint32_t better = 0, as_good = 0;
#pragma unroll
    for (int j = 0; j < kItems<Key>; ++j) {
      if (items.scores[j] > t.most) better |= 1u << j;
      if (items.scores[j] >= t.least) as_good |= 1u << j;
    }
    return Marks{better & items.exist, (as_good ^ better) & items.exist};
  };
  Tally done = 0;
  if (plan.histograms) {
    Tally* const tallies = plan.tallies + place.row * plan.spans.spans.value();
    if (stage == plan.passes) {
      ForEachChunk<kThreads>(plan, place, [&](const Items<Key>& items) {
        const Marks marks = mark(items);
        done += Tally(__popc(marks.tying)) << 32 | __popc(marks.better);
      });
      done = TeamSum(done);
      if (Lane() == 0) AtomicAdd(tallies + place.span, done);
      return;
    }
    for (int span = Lane(); span < place.span; span += kWarp) done += tallies[span];
    done = TeamSum(done);
  }

  const SortProblem& p = plan.selection.problem;
  const int64_t out = place.Start(p.shape.WithLength(p.keep));
  const auto write = [&](uint32_t rank, Score<Key> score, int32_t position) {
    const int64_t at = out + rank * p.shape.inner;
    if (p.values) p.values.as<Key>()[at] = plan.merit_of.BitsOf(score - kSign<Key>);
    if (p.indices) p.indices.as<int32_t>()[at] = position;
  };
  const auto widen = [](uint32_t tally) { return Tally{tally >> 16} << 32 | (tally & 0xffff); };
  int turn = 0;
  ForEachChunk<kThreads>(plan, place, [&](const Items<Key>& items) {
    auto [kept, tying] = mark(items);
    uint32_t in_chunk, total;
    Scan<kThreads>(scans[turn ^= 1])
        .ExclusiveSum(__popc(tying) << 16 | __popc(kept), in_chunk, total);
    const Tally before = done + widen(in_chunk);
    done += widen(total);
    uint32_t ties = before >> 32, rank = uint32_t(before) + min(ties, t.quota);
    for (; tying && ties < t.quota; tying &= tying - 1, ++ties) kept |= tying & -tying;
    for (; kept; kept &= kept - 1, ++rank) {
      const int chosen = __ffs(kept) - 1;
      Score<Key> score = 0;
#pragma unroll
      for (int j = 0; j < kItems<Key>; ++j) score = j == chosen ? items.scores[j] : score;
      if (plan.selection.ranks) {
        kept_scores[rank] = score, kept_positions[rank] = items.first_position + chosen;
      } else {
        write(rank, score, items.first_position + chosen);
      }
    }
  });
  if (!plan.selection.ranks) return;
  __syncthreads();
  for (uint32_t j = threadIdx.x; j < p.keep; j += kThreads) {
    const Score<Key> own = kept_scores[j];
    int rank = 0;
#pragma unroll 4
    for (uint32_t i = 0; i < uint32_t(p.keep); ++i)
      rank += i < j ? kept_scores[i] >= own : kept_scores[i] > own;
    write(rank, own, kept_positions[j]);
  }
}

template <typename Key>
struct Plans {
  Plan<Key> in_turn[2];
  int count;
};

template <int kThreads, typename Key>
__global__ void __launch_bounds__(kThreads, (sizeof(Key) < 8 ? 1024 : 768) / kThreads)
    Select(const __grid_constant__ Plans<Key> plans, int stage) {
  for (int i = 0; i < plans.count; ++i) {
    SelectInSpan<kThreads>(plans.in_turn[i], stage);
    __syncthreads();
  }
}

int64_t LengthToRead(const Selection& s) {
  return s.groups.numbers ? s.groups.count << s.groups.bits : s.problem.shape.length;
}

Spans Share(const Selection& s) {
  const int64_t length = LengthToRead(s);
  return {s.problem.shape.rows(), length,
          length > kLongestUnshared ? kResidentThreads / kBlock / 2 : 1, kItems<int8_t> * kBlock};
}

template <typename Key>
Plan<Key> MakePlan(const Selection& s, const Workers& workers) {
  const int64_t rows = s.problem.shape.rows(), length = LengthToRead(s);
  const Spans spans = Share(s);
  const int bits =
      sizeof(Key) == 1 || length <= kLongestForNarrowDigits ? kNarrowDigit : kWideDigit;
  Plan<Key> plan{s,
                 Merit<Key>(s.problem),
                 length,
                 bits,
                 int(CeilDiv(kBitsOf<Key>, bits)),
                 {spans.count, s.problem.shape.inner},
                 spans.size,
                 nullptr,
                 nullptr};
  if (spans.count > 1) {
    plan.tallies = workers.TakeZeros<Tally>(rows * spans.count + (rows * plan.passes << bits) / 2);
    plan.histograms = reinterpret_cast<uint32_t*>(plan.tallies + rows * spans.count);
  }
  return plan;
}

}  // namespace

bool CanRank(const Selection& selection) {
  // It saves a launch, but does more work than a network.
  return selection.problem.keep <=
             (selection.problem.shape.rows() < kManyRows ? kMostRanked : kWarp) &&
         Share(selection).count == 1;
}

void RadixSelect(const std::optional<Selection>& first, const Selection& selection,
                 const Workers& workers) {
  const bool together = first && Share(*first).count * Share(selection).count == 1;
  if (first && !together) RadixSelect({}, *first, workers);
  VisitWidth(selection.problem.dtype.bytes, [&]<typename Bits>() {
    using Key = Signed<Bits>;
    const Workers::Scope scope(workers);
    const Plan<Key> plan = MakePlan<Key>(selection, workers);
    const int64_t rows = selection.problem.shape.rows();
    const bool narrow = rows >= kManyRows && plan.length <= kLongestForNarrowDigits;
    const Plans<Key> plans{{together ? MakePlan<Key>(*first, workers) : plan, plan}, 1 + together};
    for (int stage = 0; stage < (plan.histograms ? plan.passes + 2 : 1); ++stage) {
      workers.Launch(narrow ? Select<kNarrowBlock, Key> : Select<kBlock, Key>,
                     {rows * plan.spans.spans.value(), narrow ? kNarrowBlock : kBlock}, plans,
                     stage);
    }
  });
}

}  // namespace numr
