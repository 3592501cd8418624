// Long rows: a stable radix sort by bytes, least significant first, in the manner of Onesweep
// (Adinets and Merrill, 2022). One pass counts every digit. In each later one, a block ranks a
// tile, and learns where its digits go by looking back at the counts that earlier tiles have
// published.
//
// It is built from CUB's parts. CUB's whole sort would need a pass before and after for our order
// of NaNs, and gives each row of a batch only one block. Here the elements move as they are, with
// the key computed on the way; any rows share the GPU; and a byte that never varies gets no pass.
#include <cub/block/block_scan.cuh>
#include <cub/util_ptx.cuh>

#include "cuda/sort/sort.cuh"

namespace numr {
namespace {

constexpr int kDigitBits = 8, kDigits = 1 << kDigitBits;
constexpr int kThreads = kDigits, kWarps = kThreads / kWarp;
// Blocks: two leave their phases too little to overlap, and four spill.
constexpr int kResident = 3;
// Tiles start faster than one load returns, so a block reads this many predecessors at once.
constexpr int kLookBack = 4;
constexpr int kCountingItems = 8;  // loads in flight

// `Index` holds a position in a row, with two bits to spare.
template <typename Key, typename Index>
constexpr int kItems = sizeof(Key) == 8 || sizeof(Index) == 8 ? 16 : 24;

template <typename Key, typename Index>
struct Radix {
  SortProblem problem;
  KeyOrder<Key> order;
  const int32_t* labels;
  Condition needed;
  // Rows are contiguous here. A pass that has n more after it writes to buffer n % 2.
  Key* keys[2];
  Index* indices[2];

  Index* starts;    // [row][pass][digit]: the digit's count, and then where it starts
  Index* progress;  // [row][tile][digit]: see LookBack
  Index* live;      // bit p: whether pass p has more than one digit in some row

  template <bool kMerges>
  NUMR_DEVICE int Digit(Key bits, int pass) const {
    const Key key = kMerges ? order.Merged(bits) : order.Distinct(bits);
    return (int(key >> pass * kDigitBits) ^ (pass + 1 == sizeof(Key) ? kDigits / 2 : 0)) &
           (kDigits - 1);
  }
};

template <typename Key, typename Index, bool kMerges>
__global__ void __launch_bounds__(kDigits)
    CountDigits(Radix<Key, Index> r, SpanOrder spans, int64_t span_size) {
  constexpr int kPasses = sizeof(Key);
  __shared__ uint32_t counts[kPasses][kDigits];
  if (!r.needed.holds()) return;
  for (auto& of_pass : counts) of_pass[threadIdx.x] = 0;
  __syncthreads();
  const AxisShape shape = r.problem.shape;
  const auto place = spans(blockIdx.x);
  const int64_t first = place.span * span_size, step = kDigits * shape.inner;
  const Key* at =
      r.problem.input.template as<Key>() + place.Start(shape) + (first + threadIdx.x) * shape.inner;
  int64_t left = std::min(span_size, shape.length - first) - threadIdx.x;
  const auto count = [&](Key bits) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass)
      atomicAdd(&counts[pass][r.template Digit<kMerges>(bits, pass)], 1);
  };
  for (; left > (kCountingItems - 1) * kDigits; left -= kCountingItems * kDigits) {
    Key bits[kCountingItems];
    for (Key& item : bits) item = *at, at += step;
    for (Key item : bits) count(item);
  }
  for (; left > 0; left -= kDigits, at += step) count(*at);
  __syncthreads();
  for (int pass = 0; pass < kPasses; ++pass) {
    const uint32_t total = counts[pass][threadIdx.x];
    if (total) AtomicAdd(&r.starts[(place.row * kPasses + pass) * kDigits + threadIdx.x], total);
  }
}

template <typename Index>
__global__ void __launch_bounds__(kDigits)
    FindStarts(Index* starts, int passes, Index length, Index* live) {
  using Scan = cub::BlockScan<Index, kDigits, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ typename Scan::TempStorage scan;
  const Index count = starts[GridThread()];
  Scan(scan).ExclusiveSum(count, starts[GridThread()]);
  if (!__syncthreads_or(count == length) && threadIdx.x == 0) {
    atomicOr(reinterpret_cast<Atomic<Index>*>(live), 1u << blockIdx.x % passes);
  }
}

// Each tile publishes its count of a digit, and later the total up to its own end. The two top bits
// say which. They count on from pass to pass, so that nothing need be cleared between.
template <typename Index>
class LookBack {
 public:
  NUMR_DEVICE LookBack(Index* entry, int earlier_passes)
      : entry_(entry), own_(Index(2 * earlier_passes + 1) << kShift), total_(own_ + kUnit) {}

  NUMR_DEVICE void Publish(Index count) const { *entry_ = own_ | count; }

  NUMR_DEVICE Index SumBefore(int64_t tile, Index count) const {
    Index sum = 0;
    for (int behind = 1;;) {
      Index seen[kLookBack];
#pragma unroll
      for (int j = 0; j < kLookBack; ++j) {
        seen[j] = behind + j <= tile ? entry_[-int64_t{behind + j} * kDigits] : total_;
      }
#pragma unroll
      for (const Index entry : seen) {
        if ((entry ^ total_) < kUnit) {
          sum += entry ^ total_;
          *entry_ = total_ | (sum + count);
          return sum;
        }
        if ((entry ^ own_) >= kUnit) break;
        sum += entry ^ own_, ++behind;
      }
    }
  }

 private:
  static constexpr int kShift = kBitsOf<Index> - 2;
  static constexpr Index kUnit = Index{1} << kShift;

  volatile Index* entry_;
  Index own_, total_;
};

// `kLeading` allows rows of the input and the outputs to be interleaved.
template <typename Key, typename Index, bool kMerges, bool kLeading>
__global__ void __launch_bounds__(kThreads, kResident)
    MoveByDigit(const __grid_constant__ Radix<Key, Index> r, SpanOrder tiles, int pass) {
  constexpr int kEach = kItems<Key, Index>, kTile = kThreads * kEach, kPasses = sizeof(Key);
  using Scan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ typename Scan::TempStorage scan;
  __shared__ uint16_t warp_counts[kWarps][kDigits];
  __shared__ Index shifts[kDigits];  // from a digit's slots in the tile to its place in the row

  Key* const tile_keys = DynamicShared<Key>();
  Index* const tile_indices = reinterpret_cast<Index*>(tile_keys + kTile);

  const uint32_t live = std::max<Index>(*r.live, 1);
  if (!r.needed.holds() || !(live >> pass & 1)) return;
  uint16_t* const counts = warp_counts[Warp()];
  for (int digit = Lane(); digit < kDigits; digit += kWarp) counts[digit] = 0;
  __syncwarp();

  const SortProblem& p = r.problem;
  const int earlier = __popc(live & ((1 << pass) - 1)), later = __popc(live >> (pass + 1));
  const auto place = tiles(blockIdx.x);  // blocks start in order, as CUB's own scans assume
  const int64_t tile_start = place.span * kTile, buffer_start = place.row * p.shape.length;
  const int size = std::min<int64_t>(kTile, p.shape.length - tile_start);
  const int first = Warp() * kWarp * kEach + Lane();  // this thread's items are a warp apart
  const int64_t in_step = kLeading && !earlier ? p.shape.inner : 1;
  const int64_t in =
      (earlier ? buffer_start : place.Start(p.shape)) + (tile_start + first) * in_step;

  const bool has_items = first - Lane() < size, is_full = first - Lane() + kWarp * kEach <= size;
  const auto load = [&](auto& items, const auto* from) {
    if (is_full) {
#pragma unroll
      for (int j = 0; j < kEach; ++j) items[j] = (from + in)[j * kWarp * in_step];
    } else {
#pragma unroll
      for (int j = 0; j < kEach; ++j)
        items[j] = (from + in)[min(j * kWarp, size - 1 - first) * in_step];
    }
  };

  // Ranks each item among its warp's with the same digit. Missing items come after all others.
  Key bits[kEach];
  int slots[kEach];  // at first the digit, and then that above the rank
  if (has_items) {
    load(bits, earlier ? r.keys[(later + 1) % 2] : p.input.template as<Key>());
#pragma unroll
    for (int j = 0; j < kEach; ++j) slots[j] = r.template Digit<kMerges>(bits[j], pass);
    if (!is_full) {
#pragma unroll
      for (int j = 0; j < kEach; ++j) slots[j] = first + j * kWarp < size ? slots[j] : kDigits - 1;
    }
#pragma unroll
    for (int j = 0; j < kEach; ++j) {
      const int digit = slots[j];
      // In halves: all eight bits at once take more predicates than ptxas can always find.
      const uint32_t peers = cub::MatchAny<kDigitBits / 2>(digit) &
                             cub::MatchAny<kDigitBits / 2>(digit >> kDigitBits / 2);
      const int rank = counts[digit] + LanesBefore(peers);
      __syncwarp();
      if (peers >> Lane() == 1) counts[digit] = rank + 1;
      __syncwarp();
      slots[j] = digit << 16 | rank;
    }
  }
  __syncthreads();

  // Thread d turns the warps' counts of digit d into their first slots.
  const LookBack<Index> look_back(
      r.progress + (place.row * tiles.spans.value() + place.span) * kDigits + threadIdx.x, earlier);
  int count = 0, digit_slot;
  for (const auto& of_warp : warp_counts) count += of_warp[threadIdx.x];
  look_back.Publish(count);
  Scan(scan).ExclusiveSum(count, digit_slot);
  for (int slot = digit_slot; auto& of_warp : warp_counts) {
    const int own = of_warp[threadIdx.x];
    of_warp[threadIdx.x] = slot, slot += own;
  }
  __syncthreads();

  if (has_items) {
#pragma unroll
    for (int j = 0; j < kEach; ++j) {
      slots[j] = counts[slots[j] >> 16] + (slots[j] & 0xffff);
      tile_keys[slots[j]] = bits[j];
    }
    if (p.indices) {
      Index indices[kEach];
#pragma unroll
      for (int j = 0; j < kEach; ++j) indices[j] = tile_start + first + j * kWarp;
      if (earlier) {
        load(indices, r.indices[(later + 1) % 2]);
      } else if (r.labels) {
        load(indices, r.labels);
      }
#pragma unroll
      for (int j = 0; j < kEach; ++j) tile_indices[slots[j]] = indices[j];
    }
  }
  const Index start = r.starts[(place.row * kPasses + pass) * kDigits + threadIdx.x];
  shifts[threadIdx.x] = start + look_back.SumBefore(place.span, count) - digit_slot;
  __syncthreads();

  const int64_t out = later ? buffer_start : place.Start(p.shape.WithLength(p.keep));
  const int64_t out_step = kLeading && !later ? p.shape.inner : 1;
  const Index limit = later ? p.shape.length : p.keep;
  const auto write = [&](auto store) {
    const auto position_of = [&](int slot) {
      return shifts[r.template Digit<kMerges>(tile_keys[slot], pass)] + slot;
    };
    if (size == kTile && limit == p.shape.length) {
      constexpr int kBatch = 4;  // whose loads overlap
#pragma unroll
      for (int batch = 0; batch < kEach; batch += kBatch) {
        Index positions[kBatch];
        Key keys[kBatch];
        for (int j = 0; j < kBatch; ++j) {
          const int slot = (batch + j) * kThreads + threadIdx.x;
          keys[j] = tile_keys[slot], positions[j] = position_of(slot);
        }
        for (int j = 0; j < kBatch; ++j)
          store(positions[j] * out_step, keys[j], (batch + j) * kThreads + threadIdx.x);
      }
      return;
    }
    for (int slot = threadIdx.x; slot < size; slot += kThreads) {
      const Index position = position_of(slot);
      if (position < limit) store(position * out_step, tile_keys[slot], slot);
    }
  };
  const bool has_keys = later || p.values;
  Key* const keys = (later ? r.keys[later % 2] : p.values.template as<Key>()) + out;
  const auto write_with = [&](auto* indices) {
    write([&](int64_t at, Key key, int slot) {
      if (has_keys) keys[at] = key;
      indices[at] = tile_indices[slot];
    });
  };
  if (!p.indices) {
    write([&](int64_t at, Key key, int) { keys[at] = key; });
  } else if (later || p.indices.bytes == sizeof(Index)) {
    write_with((later ? r.indices[later % 2] : p.indices.template as<Index>()) + out);
  } else {
    write_with(p.indices.template as<std::conditional_t<sizeof(Index) == 4, int64_t, int32_t>>() +
               out);
  }
}

template <typename Key, typename Index, bool kMerges>
void SortAs(const SortProblem& problem, const int32_t* labels, Condition needed,
            const Workers& workers) {
  constexpr int kPasses = sizeof(Key), kTile = kThreads * kItems<Key, Index>;
  const AxisShape shape = problem.shape;
  const int64_t rows = shape.rows(), tiles = CeilDiv(shape.length, kTile);
  const Workers::Scope scope(workers);
  Radix<Key, Index> r{problem, {problem.dtype, problem.order}, labels, needed, {}, {}, {}, {}, {}};

  // An output that is large enough is one of the two buffers.
  const auto provide = [&]<typename T>(T*(&buffers)[2], Output output) {
    const bool fits = output && problem.keep == shape.length && output.bytes >= int{sizeof(T)};
    if (kPasses > 1) buffers[1] = workers.Take<T>(shape.size());
    if (kPasses > 2) buffers[0] = fits ? output.as<T>() : workers.Take<T>(shape.size());
  };
  provide(r.keys, problem.values);
  if (problem.indices) provide(r.indices, problem.indices);
  r.starts = workers.TakeZeros<Index>(rows * (kPasses + tiles) * kDigits + 1);
  r.progress = r.starts + rows * kPasses * kDigits;
  r.live = r.progress + rows * tiles * kDigits;

  const Spans spans(rows, shape.length, kResidentThreads / kDigits, 2 * kCountingItems * kDigits);
  workers.Launch(CountDigits<Key, Index, kMerges>, {rows * spans.count, kDigits}, r,
                 {spans.count, shape.inner}, spans.size);
  workers.Launch(FindStarts<Index>, {rows * kPasses, kDigits}, r.starts, kPasses, shape.length,
                 r.live);
  // The longest rows are too rare to have a kernel without strides.
  const auto move = shape.inner > 1 ? MoveByDigit<Key, Index, kMerges, true>
                                    : MoveByDigit<Key, Index, kMerges, sizeof(Index) == 8>;
  const int64_t slot_bytes = sizeof(Key) + (problem.indices ? sizeof(Index) : 0);
  for (int pass = 0; pass < kPasses; ++pass) {
    workers.Launch(move, {rows * tiles, kThreads, kTile * slot_bytes}, r, {tiles, shape.inner},
                   pass);
  }
}

}  // namespace

void RadixSort(const SortProblem& problem, const int32_t* labels, Condition needed,
               const Workers& workers) {
  VisitWidth(problem.dtype.bytes, [&]<typename Bits>() {
    using Key = Signed<Bits>;
    const bool merges = problem.merges();
    const bool wide = problem.shape.length + (1 << 16) > 1 << 30;  // a last tile counts its padding
    const auto sort = wide ? (merges ? SortAs<Key, uint64_t, true> : SortAs<Key, uint64_t, false>)
                           : (merges ? SortAs<Key, uint32_t, true> : SortAs<Key, uint32_t, false>);
    sort(problem, labels, needed, workers);
  });
}

}  // namespace numr
