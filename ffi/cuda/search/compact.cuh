// Finds the positions in each row that pass a test, in order.
//
// A warp takes a span of a row, 1024 elements at a time, with one bit of a lane's word for each. A
// scan of the words' counts gives the positions their ranks, and they are handed on through shared
// memory so that neighbouring lanes write neighbouring results. Where rows have several spans, a
// first pass sums up each one and keeps its words, so that the input is still read only once.
#pragma once

#include <cub/warp/warp_scan.cuh>

#include "cuda/indexing.cuh"

namespace numr {

// A position that passed, with its number in the row and the position before it, or -1.
struct Found {
  int64_t rank, position, previous;
};

namespace compaction {

inline constexpr int kChunk = kWarp * kWarp, kWarps = kBlock / kWarp;

// Of the positions in a stretch of a row.
struct alignas(16) Summary {
  NUMR_DEVICE void Add(Summary other) { count += other.count, last = max(last, other.last); }
  NUMR_DEVICE Summary OverWarp() const { return {TeamSum(count), WarpMax(last)}; }

  int64_t count, last;
};

struct Layout {
  Condition needed;
  int64_t rows, length, span_size;
  Divisor<> spans;  // 1, or whole blocks
  uint32_t* words;
  Summary *of_spans, *of_blocks;
};

// The lane's word for the chunk from `first` on.
template <typename Passes>
NUMR_DEVICE uint32_t Mark(Passes passes, int64_t first, int64_t length) {
  constexpr int kInFlight = sizeof(passes.Load(0)) < 4 ? 32 : sizeof(passes.Load(0)) < 8 ? 16 : 8;
  uint32_t word = 0;
  const auto mark = [&]<int kBatch>(int count) {
#pragma unroll 1
    for (int part = 0; part * kWarp < count; part += kBatch) {
      decltype(passes.Load(0)) items[kBatch];
      const auto offset = [&](int j) { return (part + j) * kWarp + Lane(); };
#pragma unroll
      for (int j = 0; j < kBatch; ++j) {
        items[j] = passes.Load(kBatch == kInFlight ? first + offset(0) + j * kWarp
                                                   : first + min(offset(j), count - 1));
      }
#pragma unroll
      for (int j = 0; j < kBatch; ++j) {
        const uint32_t marks =
            Ballot((kBatch == kInFlight || offset(j) < count) && passes(items[j]));
        if (Lane() - part == j) word = marks;
      }
    }
  };
  first + kChunk <= length ? mark.template operator()<kInFlight>(kChunk)
                           : mark.template operator()<4>(length - first);
  if (const uint64_t end = length - 1 - first; Passes::kLastPasses && end / kWarp == Lane())
    word |= 1u << end % kWarp;
  return word;
}

template <typename Test>
__global__ void __launch_bounds__(kBlock, 4)
    SumUpSpans(Layout layout, const __grid_constant__ Test test) {
  __shared__ Summary of_warps[kWarps];
  if (!layout.needed.holds()) return;
  const int64_t warp = GridThread() / kWarp;
  const auto [row, span] = layout.spans.Divide(warp);
  const auto passes = test.InRow(row);
  uint32_t* words = layout.words + warp * layout.span_size / kWarp + Lane();
  const int64_t end = std::min((span + 1) * layout.span_size, layout.length);
  Summary summary{0, -1};
  for (int64_t first = span * layout.span_size; first < end; first += kChunk, words += kWarp) {
    const uint32_t word = *words = Mark(passes, first, layout.length);
    if (word) summary.Add({__popc(word), first + Lane() * kWarp + kWarp - 1 - __clz(word)});
  }
  summary = summary.OverWarp();
  if (Lane() == 0) layout.of_spans[warp] = of_warps[Warp()] = summary;
  __syncthreads();
  if (threadIdx.x > 0) return;
  for (int i = 1; i < kWarps; ++i) summary.Add(of_warps[i]);
  layout.of_blocks[blockIdx.x] = summary;
}

template <typename Test, typename Sink>
__global__ void __launch_bounds__(kBlock, 4)
    EmitSpans(Layout layout, const __grid_constant__ Test test, const __grid_constant__ Sink sink,
              int64_t limit, int64_t padded, Output totals) {
  constexpr int kBatch = 4;  // positions whose loads overlap
  using Scan = cub::WarpScan<int>;
  __shared__ Scan::TempStorage scans[kWarps];
  __shared__ uint16_t all_offsets[kWarps][kChunk];
  uint16_t* const offsets = all_offsets[Warp()];
  const int64_t warp = GridThread() / kWarp, spans = layout.spans.value();
  const auto [row, span] = layout.spans.Divide(warp);
  if (row >= layout.rows || !layout.needed.holds()) return;

  Summary before{0, -1};
  int64_t total = 0;
  if (layout.words) {
    const Summary* const blocks = layout.of_blocks + row * spans / kWarps;
#pragma unroll 4
    for (int block = Lane(); block < spans / kWarps; block += kWarp) {
      const Summary summary = blocks[block];
      if (block < span / kWarps) before.Add(summary);
      total += summary.count;
    }
    if (Lane() < Warp()) before.Add(layout.of_spans[warp - Warp() + Lane()]);
    before = before.OverWarp(), total = TeamSum(total);
  }

  const auto passes = test.InRow(row);
  const auto out = sink.InRow(row);
  const uint32_t* words = layout.words + warp * layout.span_size / kWarp + Lane();
  const int64_t begin = span * layout.span_size,
                end = std::min(begin + layout.span_size, layout.length);
  uint32_t next = layout.words && begin < end ? *words : 0;
  for (int64_t first = begin; first < end; first += kChunk) {
    uint32_t word = layout.words ? next : Mark(passes, first, end);
    if (layout.words && first + kChunk < end) next = *(words += kWarp);
    int slot, count;
    Scan(scans[Warp()]).ExclusiveSum(__popc(word), slot, count);
    if (count > 0 && before.count < limit) {
      for (; word; word &= word - 1) offsets[slot++] = Lane() * kWarp + __ffs(word) - 1;
      __syncwarp();
      const int taken = std::min<int64_t>(count, limit - before.count);
      const auto found = [&](int i) {
        return Found{before.count + i, first + offsets[i],
                     i ? first + offsets[i - 1] : before.last};
      };
      for (int i = Lane(); i < taken; i += kBatch * kWarp) {
        decltype(out.Fetch({})) fetched[kBatch];
#pragma unroll
        for (int j = 0; j < kBatch; ++j)
          fetched[j] = out.Fetch(found(min(i + j * kWarp, taken - 1)));
#pragma unroll
        for (int j = 0; j < kBatch; ++j) {
          if (i + j * kWarp < taken) out.Take(found(i + j * kWarp), fetched[j]);
        }
      }
      before.last = first + offsets[count - 1];
      __syncwarp();
    }
    before.count += count;
  }
  if (!layout.words) total = before.count;
  if (totals && span == 0 && Lane() == 0) StoreIndex(totals, row, total);
  if (total >= padded) return;
  const int64_t share = spans == 1 ? padded : layout.spans.Divide(padded - total).quotient + 1,
                start = total + span * share;
#pragma unroll 4
  for (int64_t rank = start + Lane(); rank < std::min(start + share, padded); rank += kWarp)
    out.Pad(rank);
}

}  // namespace compaction

// What a sink's row need not define.
struct SinkRow {
  NUMR_DEVICE bool Fetch(Found) const { return {}; }
  NUMR_DEVICE void Take(Found, bool) const {}
  NUMR_DEVICE void Pad(int64_t) const {}
};

// With passes = test.InRow(row), a position is found if passes(passes.Load(position)), or if it is
// the row's last and the test says kLastPasses. With out = sink.InRow(row), the first `limit` found
// go to out.Take(found, out.Fetch(found)), and the unused ranks below `padded` to out.Pad(rank).
// `totals` is optional, and counts all that were found.
template <typename Test, typename Sink>
void Compact(int64_t rows, int64_t length, const Test& test, const Sink& sink, int64_t limit,
             int64_t padded, Output totals, const Workers& workers, Condition needed = {}) {
  using namespace compaction;
  constexpr int64_t kLongestAlone = 4 * kChunk;  // takes a warp as long as another launch would
  const int64_t work = std::max(length, padded);
  const int64_t blocks = Spans(rows, work, kResidentThreads / kBlock, kWarps * kChunk).count;
  const int64_t spans =
      work <= kLongestAlone || rows * kWarp >= kResidentThreads ? 1 : blocks * kWarps;
  const Workers::Scope scope(workers);
  Layout layout{needed, rows, length, RoundUp(CeilDiv(length, spans), kChunk), spans, {}, {}, {}};
  const Grid grid{CeilDiv(rows * spans, kWarps)};
  if (spans > 1) {
    layout.words =
        workers.Take<uint32_t>(std::max<int64_t>(rows * spans * layout.span_size / kWarp, 1));
    layout.of_spans = workers.Take<Summary>(rows * spans);
    layout.of_blocks = workers.Take<Summary>(grid.blocks);
    workers.Launch(SumUpSpans<Test>, grid, layout, test);
  }
  workers.Launch(EmitSpans<Test, Sink>, grid, layout, test, sink, limit, padded, totals);
}

}  // namespace numr
