// Finds the kth best key digit by digit, from histograms of the elements that match its digits so
// far. Then collects those that beat it, and the first few that tie with it, in input order. The
// extremes of the matching elements show which digits they all share, and those get no pass.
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
constexpr int kSpareBin = 1 << kWideDigit;  // counting the rest there is faster than branching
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
  uint64_t* reaches;     // [row][pass][2]: see FindThreshold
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
  uint32_t exist;  // a bit for each. The others score 0, so counting them changes no choice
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
  const uint32_t begin = place.span * plan.span_size;
  const int size = std::min(plan.span_size, plan.length - begin), last = problem.shape.length - 1;
  // Starting a little early aligns the loads of a row that is not aligned itself.
  const int misaligned = reinterpret_cast<uintptr_t>(row) % kPackBytes / sizeof(Key);
  const bool packs = step == 1 && !(groups.numbers && misaligned);
  for (int chunk = packs ? -misaligned : 0; chunk < size; chunk += kEach * kThreads) {
    const int offset = chunk + threadIdx.x * kEach;
    int first = begin + offset, following = size - 1 - offset;
    if (groups.numbers && following >= 0) {
      first = numbers[(first >> groups.bits) * step] << groups.bits |
              (first & ((1 << groups.bits) - 1));
      following = last - first;
    }
    Items<Key> items{{}, (1u << kEach) - 1, first};
    Pack<Key, kEach> bits;
    if (packs && offset >= 0 && following >= kEach - 1) {
      bits = *reinterpret_cast<const Pack<Key, kEach>*>(row + first);
    } else {
      items.exist =
          following < 0 ? 0 : ((2u << min(following, kEach - 1)) - 1) & ~0u << max(-offset, 0);
      const Key* from = row + first * step;
#pragma unroll
      for (int j = 0; j < kEach; ++j, from += step)
        bits.at[j] = items.exist >> j & 1 ? *from : plan.merit_of.worst_bits();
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

// Counts the scores in `t` by their distance from its top, and finds how far they reach from each
// of its ends towards the other. The first pass takes them to reach all the way.
template <int kThreads, typename Key>
NUMR_DEVICE void CountSpan(const Plan<Key>& plan, SpanOrder::Place place, bool first_pass,
                           Threshold<Key> t, int shift, uint32_t* counts, Score<Key>* reaches) {
  const Score<Key> width = t.most - t.least;
  Score<Key> farthest = first_pass ? width : 0, nearest = width - farthest;
  ForEachChunk<kThreads>(plan, place, [&](const Items<Key>& items) {
    if (!items.exist) return;
    if (first_pass) {
      for (const Score<Key> score : items.scores) atomicAdd(&counts[(t.most - score) >> shift], 1);
      return;
    }
    bool any = false;
    for (const Score<Key> score : items.scores) any |= t.most - score <= width;
    if (!any) return;
    for (const Score<Key> score : items.scores) {
      const Score<Key> distance = t.most - score;
      const bool matches = distance <= width;
      atomicAdd(&counts[matches ? uint32_t(distance >> shift) : kSpareBin], 1);
      farthest = max(farthest, matches ? distance : 0), nearest = min(nearest, distance);
    }
  });
  const Score<Key> down = WarpMax(farthest), up = WarpMax(width - nearest);
  if (Lane() < 2) AtomicMax(&reaches[Lane()], Lane() ? up : down);
}

// Returns false if the stage ends before the threshold is known.
template <int kThreads, typename Key>
NUMR_DEVICE bool FindThreshold(const Plan<Key>& plan, SpanOrder::Place place, int stage,
                               Threshold<Key>& t) {
  __shared__ typename Scan<kThreads>::TempStorage scan;
  __shared__ uint32_t counts[kSpareBin + 1];  // the best digit first
  __shared__ Score<Key> reaches[2];
  __shared__ Threshold<Key> narrowed;
  __shared__ bool all_wanted;
  const int digits = 1 << plan.digit_bits, owned = digits / kThreads;
  t = {0, 2 * kSign<Key> - 1, uint32_t(plan.selection.problem.keep)};
  for (int pass = 0; t.least < t.most; ++pass) {
    const int shift = max(64 - __clzll(t.most - t.least) - plan.digit_bits, 0);
    uint32_t* const totals = plan.histograms + (place.row * plan.passes + pass) * digits;
    uint64_t* const own_reach = plan.reaches + (place.row * plan.passes + pass) * 2 + threadIdx.x;
    const bool replays = plan.histograms && pass < stage;
    for (int i = threadIdx.x; i < digits; i += kThreads) counts[i] = replays ? totals[i] : 0;
    if (threadIdx.x < 2) reaches[threadIdx.x] = replays ? *own_reach : 0;
    __syncthreads();
    if (!replays) {
      CountSpan<kThreads>(plan, place, pass == 0, t, shift, counts, reaches);
      __syncthreads();
      if (plan.histograms) {
        for (int i = threadIdx.x; i < digits; i += kThreads) {
          if (counts[i]) atomicAdd(&totals[i], counts[i]);
        }
        if (threadIdx.x < 2) AtomicMax(own_reach, reaches[threadIdx.x]);
        return false;
      }
    }
    uint32_t digit = threadIdx.x * owned, sum = 0, before;
    for (int j = 0; j < owned; ++j)
      sum += counts[digit + ((j + Lane() / 4) & (owned - 1))];  // in turn over the banks
    Scan<kThreads>(scan).ExclusiveSum(sum, before);
    if (before < t.quota && t.quota <= before + sum) {
      while (before + counts[digit] < t.quota) before += counts[digit++];
      const Score<Key> near = Score<Key>{digit} << shift,
                       far = near | ((Score<Key>{1} << shift) - 1);
      narrowed = {t.most - min(far, reaches[0]), min(t.most - near, t.least + reaches[1]),
                  t.quota - before};
      all_wanted = counts[digit] == t.quota - before;
    }
    __syncthreads();
    t = narrowed;
    if (all_wanted) break;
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
  const auto write = [&](uint32_t rank, Key bits, int32_t position) {
    const int64_t at = out + rank * p.shape.inner;
    if (p.values) p.values.as<Key>()[at] = bits;
    if (p.indices) p.indices.as<int32_t>()[at] = position;
  };
  const auto bits_of = [&](Score<Key> score) { return plan.merit_of.BitsOf(score - kSign<Key>); };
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
    if (!plan.selection.ranks && __reduce_add_sync(kAllLanes, __popc(kept)) > kWarp) {
      // So many are worth reading again, such that neighbouring lanes write neighbouring ones.
      const Key* const row = p.input.as<Key>() + place.Start(p.shape);
      const int item = Lane() % kItems<Key>;
#pragma unroll 4
      for (int owner = Lane() / kItems<Key>; owner < kWarp; owner += kWarp / kItems<Key>) {
        const uint32_t its = FromLane(kept, owner);
        const uint32_t its_rank = FromLane(rank, owner) + __popc(its & ((1 << item) - 1));
        const int32_t position = FromLane(items.first_position, owner) + item;
        if (its >> item & 1) write(its_rank, __ldg(row + position * p.shape.inner), position);
      }
      return;
    }
    for (; kept; kept &= kept - 1, ++rank) {
      const int chosen = __ffs(kept) - 1;
      Score<Key> score = 0;
#pragma unroll
      for (int j = 0; j < kItems<Key>; ++j) score = j == chosen ? items.scores[j] : score;
      if (plan.selection.ranks) {
        kept_scores[rank] = score, kept_positions[rank] = items.first_position + chosen;
      } else {
        write(rank, bits_of(score), items.first_position + chosen);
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
    write(rank, bits_of(own), kept_positions[j]);
  }
}

template <typename Key>
struct Plans {
  Plan<Key> first, last;
  bool has_first;
};

template <int kThreads, typename Key>
__global__ void __launch_bounds__(kThreads, (sizeof(Key) < 8 ? 1024 : 768) / kThreads)
    Select(const __grid_constant__ Plans<Key> plans, int stage) {
  // Not a loop: with an index, each use of a plan would take an instruction to load it.
  if (plans.has_first) {
    SelectInSpan<kThreads>(plans.first, stage);
    __syncthreads();
  }
  SelectInSpan<kThreads>(plans.last, stage);
}

int64_t LengthToRead(const Selection& s) {
  return s.groups.numbers ? s.groups.count << s.groups.bits : s.problem.shape.length;
}

Spans Share(const Selection& s) {
  const int64_t rows = s.problem.shape.rows(), length = LengthToRead(s);
  // The second term keeps offsets in a span well within 32 bits.
  const int64_t wanted = std::max(kResidentThreads / kBlock / 2, rows * CeilDiv(length, 1 << 30));
  return {rows, length, length > kLongestUnshared ? wanted : 1, kItems<int8_t> * kBlock};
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
                 nullptr,
                 nullptr};
  if (spans.count > 1) {
    const int64_t passes = rows * plan.passes;
    plan.tallies = workers.TakeZeros<Tally>(rows * spans.count + 2 * passes + (passes << bits) / 2);
    plan.reaches = plan.tallies + rows * spans.count;
    plan.histograms = reinterpret_cast<uint32_t*>(plan.reaches + 2 * passes);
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
    const Plans<Key> plans{together ? MakePlan<Key>(*first, workers) : plan, plan, together};
    for (int stage = 0; stage < (plan.histograms ? plan.passes + 2 : 1); ++stage) {
      workers.Launch(narrow ? Select<kNarrowBlock, Key> : Select<kBlock, Key>,
                     {rows * plan.spans.spans.value(), narrow ? kNarrowBlock : kBlock}, plans,
                     stage);
    }
  });
}

}  // namespace numr
