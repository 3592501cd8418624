// Combines a term per id into that id's bin, by integer atomics, whose order does not matter.
//
// Where the ids outnumber the bins, each block keeps a table in shared memory. If that is too
// large, several blocks read the same ids and each keeps a window of it. Otherwise terms go
// straight to memory, except for those of the first bins that a block meets, among which any
// crowded ones will be.
//
// `Terms` has the types Cell (in shared memory) and Total, both zero at first, and the functions
// Weight(index), Term(weight, bin), Combine(Cell*, Cell) and Flush(Total*, Cell).
#pragma once

#include "common/search_problems.h"
#include "cuda/indexing.cuh"

namespace numr {
namespace tally {

inline constexpr int kItems = 8;  // loads in flight
inline constexpr int kWideBlock = 1024;
inline constexpr int kCachedBins = 1024;
// Each window costs a read of the ids, which is about a tenth of what atomics in memory would.
inline constexpr int64_t kMostWindows = 8;

// Calls add(bin, term) for the kItems ids that locate(j) gives as {id's index, weight's index,
// first bin of the row}, where exists(j), and if wanted(bin in the row).
template <typename Terms, typename Exists, typename Locate, typename Wanted, typename Add>
NUMR_DEVICE void Read(const BincountProblem& p, const Terms& terms, Exists exists, Locate locate,
                      Wanted wanted, Add add) {
  uint32_t bins[kItems];
  decltype(terms.Weight(0)) weights[kItems];
  const bool is_signed = p.id_dtype.kind == DType::kSigned;
  VisitWidth(p.ids.bytes, [&]<typename Bits>() {
    Bits ids[kItems];
#pragma unroll
    for (int j = 0; j < kItems; ++j) ids[j] = exists(j) ? p.ids.as<Bits>()[locate(j).id] : 0;
#pragma unroll
    for (int j = 0; j < kItems; ++j) {
      bins[j] = is_signed && Signed<Bits>(ids[j]) < 0
                    ? 0
                    : std::min<Unsigned<WideKey<Bits>>>(ids[j], p.bins);
    }
  });
#pragma unroll
  for (int j = 0; j < kItems; ++j) {
    if (exists(j)) weights[j] = terms.Weight(locate(j).weight);
  }
#pragma unroll
  for (int j = 0; j < kItems; ++j) {
    if (exists(j) && wanted(bins[j]))
      add(j, bins[j], terms.Term(weights[j], locate(j).first_bin + bins[j]));
  }
}

struct Location {
  int64_t id, weight, first_bin;
};

template <typename Terms>
__global__ void __launch_bounds__(kWideBlock)
    InTables(BincountProblem p, const __grid_constant__ DeviceBroadcast<> batch, Terms terms,
             typename Terms::Total* totals, SpanOrder order, int64_t span_size, int window) {
  using Cell = Terms::Cell;
  Cell* const table = DynamicShared<Cell>();
  const auto place = order(blockIdx.x);
  const uint32_t low = place.column * window, size = std::min<int64_t>(window, p.bins - low);
  for (uint32_t i = threadIdx.x; i < size; i += blockDim.x) table[i] = {};
  __syncthreads();
  const auto items = batch(place.outer);
  const int64_t begin = place.span * span_size;
  const Location start{items.of[0] * p.length + begin, items.of[1] * p.length + begin,
                       place.outer * p.bins};
  const int count = std::min(span_size, p.length - begin);
  for (int first = Warp() * kWarp * kItems + Lane(); first < count; first += blockDim.x * kItems) {
    Read(
        p, terms, [&](int j) { return j * kWarp < count - first; },
        [&](int j) {
          return Location{start.id + first + j * kWarp, start.weight + first + j * kWarp,
                          start.first_bin};
        },
        [&](uint32_t bin) { return bin - low < size; },
        [&](int, uint32_t bin, Cell term) { Terms::Combine(table + (bin - low), term); });
  }
  __syncthreads();
  for (uint32_t i = threadIdx.x; i < size; i += blockDim.x)
    Terms::Flush(totals + start.first_bin + low + i, table[i]);
}

// The rows are taken as one.
template <typename Terms>
__global__ void __launch_bounds__(kBlock)
    InMemory(BincountProblem p, const __grid_constant__ DeviceBroadcast<> batch, Terms terms,
             typename Terms::Total* totals, Divisor<> length, int64_t size, int64_t span_size) {
  using Cell = Terms::Cell;
  __shared__ Atomic<int64_t> owners[kCachedBins];  // 1 + the bin
  __shared__ Cell cells[kCachedBins];
  for (int i = threadIdx.x; i < kCachedBins; i += kBlock) owners[i] = 0, cells[i] = {};
  __syncthreads();
  const int64_t end = std::min((blockIdx.x + 1) * span_size, size);
  for (int64_t first = blockIdx.x * span_size + threadIdx.x; first < end;
       first += kBlock * kItems) {
    Location locations[kItems];
#pragma unroll
    for (int j = 0; j < kItems; ++j) {
      const int64_t i = first + j * kBlock;
      locations[j] = {i, i, 0};
      if (size == p.length) continue;
      const auto [row, position] = length.Divide(i);
      const auto items = batch(row);
      locations[j] = {items.of[0] * p.length + position, items.of[1] * p.length + position,
                      row * p.bins};
    }
    Read(
        p, terms, [&](int j) { return first + j * kBlock < end; },
        [&](int j) { return locations[j]; }, [&](uint32_t bin) { return bin < p.bins; },
        [&](int j, uint32_t own, Cell term) {
          const uint64_t bin = locations[j].first_bin + own;
          const int slot =
              uint32_t(bin) * 0x9e37'79b1u / (uint32_t(-1) / kCachedBins + 1);  // Fibonacci hashing
          const uint64_t owner = atomicCAS(owners + slot, 0, bin + 1);
          owner == 0 || owner == bin + 1 ? Terms::Combine(cells + slot, term)
                                         : Terms::Flush(totals + bin, term);
        });
  }
  __syncthreads();
  for (int i = threadIdx.x; i < kCachedBins; i += kBlock) {
    if (owners[i]) Terms::Flush(totals + owners[i] - 1, cells[i]);
  }
}

}  // namespace tally

template <typename Terms>
void Tally(const BincountProblem& p, const Broadcast& batch, Terms terms,
           typename Terms::Total* totals, const Workers& workers) {
  using namespace tally;
  constexpr int64_t kCell = sizeof(typename Terms::Cell), kLeastSpan = kItems * kBlock;
  const int64_t rows = batch.size(), size = rows * p.length;
  workers.Fill(totals, 0, rows * p.bins * sizeof(*totals));
  if (size == 0) return;

  const int64_t windows = CeilDiv(p.bins, workers.shared_bytes() / kCell),
                window = CeilDiv(p.bins, windows);
  const int64_t resident = std::clamp<int64_t>(workers.shared_bytes() / (window * kCell), 1, 8);
  // Adding a table to the totals costs an atomic per bin, so a span has more ids than that.
  const Spans spans(rows, p.length, std::max(kMultiprocessors * resident / windows, size >> 29),
                    std::max(2 * window, kLeastSpan));
  const int64_t blocks = rows * spans.count * windows;
  const bool busy = blocks >= kMultiprocessors / 2 || spans.size <= 8 * kLeastSpan;
  if (windows <= kMostWindows && p.length >= std::max<int64_t>(p.bins, kBlock) && busy) {
    return workers.Launch(InTables<Terms>,
                          {blocks, resident < 8 ? kWideBlock : kBlock, window * kCell}, p, batch,
                          terms, totals, {spans.count, windows}, spans.size, window);
  }
  const Spans flat(1, size, 2 * kResidentThreads / kBlock, kLeastSpan);
  workers.Launch(InMemory<Terms>, {flat.count}, p, batch, terms, totals, p.length, size, flat.size);
}

}  // namespace numr
