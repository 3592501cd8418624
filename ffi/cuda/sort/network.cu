// Short and medium rows: a bitonic network on words (words.cuh), with one trip through memory.
//
// A block takes a tile of rows, each padded to a power of two, and each thread holds 16 consecutive
// slots. So comparisons at a distance under 16 stay in registers, those under 512 are shuffles, and
// the rest go through shared memory. That also turns the tile around for a leading axis.
#include "cuda/sort/bitonic.cuh"

namespace numr {
namespace {

constexpr int kItemBits = 4, kItems = 1 << kItemBits;
constexpr int kBlockBits = CeilLog2(kBlock), kTileBits = kBlockBits + kItemBits;
static_assert(kLongestNetworkRow == 1 << kTileBits);

// Threads that read their own slots then meet different banks.
constexpr int Padded(int slot) { return slot + (slot >> 5); }

struct Tiling {
  AxisShape shape;
  Divisor<> inner;
  int levels;    // of the network
  int row_bits;  // the logarithm of a row's slots
};

// Calls visit(item, padded slot, position, is_element, its offset, row_start) for this thread's
// share of the slots, such that a warp's offsets are adjacent. The array has `length` elements in
// each row. row_start() is the offset of the row in the input.
template <bool kLeading, int kUnrolled = kItems, typename Visit>
NUMR_DEVICE void ForEachSlot(const Tiling& t, int length, Visit visit) {
  const int rows_bits = kTileBits - t.row_bits;
  const int64_t first_row = int64_t{blockIdx.x} << rows_bits;
  const int rows = std::min<int64_t>(t.shape.rows() - first_row, 1 << rows_bits);
  if constexpr (kLeading) {
    const int row = threadIdx.x & ((1 << rows_bits) - 1), own = threadIdx.x >> rows_bits;
    const auto [outer, column] = t.inner.Divide(first_row + row);
    const int64_t start = (outer * length + own) * t.shape.inner + column;
    const int count = row < rows ? length - own : 0;
#pragma unroll kUnrolled
    for (int j = 0; j < kItems; ++j) {
      const int ahead = j * kBlock >> rows_bits;
      visit(j, Padded((row << t.row_bits) + own + ahead), own + ahead, ahead < count,
            start + ahead * t.shape.inner, [&] { return outer * t.shape.slab() + column; });
    }
  } else {
    // Each quantity is a part of the thread's own plus one that the whole warp shares.
    const int mask = (1 << t.row_bits) - 1, row = threadIdx.x >> t.row_bits,
              own = threadIdx.x & mask;
    const int64_t start = (first_row + row) * length + own;
#pragma unroll kUnrolled
    for (int j = 0; j < kItems; ++j) {
      const int below = j * kBlock >> t.row_bits, ahead = j * kBlock & mask;
      visit(j, Padded(threadIdx.x) + Padded(j * kBlock), own + ahead,
            below < rows - row && ahead < length - own, start + uint32_t(below * length + ahead),
            [&] { return (first_row + row + below) * t.shape.length; });
    }
  }
}

// Orders each item j with item j ^ kItemMask of thread threadIdx.x ^ mask.
template <int kItemMask, typename Word>
NUMR_DEVICE void CompareAcrossThreads(Word (&words)[kItems], int mask, Word* shared) {
  const bool least = threadIdx.x < (threadIdx.x ^ mask);
  if (mask < kWarp) {
#pragma unroll
    for (int j = 0; j < kItems / 2; ++j) {
      const int mirror = kItems - 1 - j;
      const Word a = FromPartner(words[j ^ kItemMask], mask);
      const Word b = FromPartner(words[mirror ^ kItemMask], mask);
      words[j] = Choose(words[j], a, least), words[mirror] = Choose(words[mirror], b, least);
    }
    return;
  }
  __syncthreads();
#pragma unroll
  for (int j = 0; j < kItems; ++j) shared[j * kBlock + threadIdx.x] = words[j];
  __syncthreads();
#pragma unroll
  for (int j = 0; j < kItems; ++j) {
    words[j] = Choose(words[j], shared[(j ^ kItemMask) * kBlock + (threadIdx.x ^ mask)], least);
  }
}

// Sorts each run of 2^levels slots.
template <typename Word>
NUMR_DEVICE void SortRuns(Word (&words)[kItems], int levels, Word* shared) {
  SortInThread(words, levels);
  for (int threads = 2; threads * kItems <= 1 << levels; threads *= 2) {
    CompareAcrossThreads<kItems - 1>(words, threads - 1, shared);
    for (int mask = threads / 4; mask > 0; mask /= 2) CompareAcrossThreads<0>(words, mask, shared);
    MergeInThread(words);
  }
}

// Blocks, such that the registers hold the words without spilling.
template <typename Word>
constexpr int kLeastResident = 5 - sizeof(Word) / 4;

template <typename Words, bool kLeading>
__global__ void __launch_bounds__(kBlock, kLeastResident<typename Words::Word>)
    SortTiles(SortProblem p, Tiling tiling, Words codec, const int32_t* labels) {
  using Key = Words::Key;
  using Word = Words::Word;
  __builtin_assume(threadIdx.x < kBlock);
  Word* const shared = DynamicShared<Word>();
  const Key* const input = p.input.as<Key>();

  Key bits[kItems];
  ForEachSlot<kLeading>(tiling, p.shape.length, [&](int j, int, int, bool real, int64_t at, auto) {
    bits[j] = real ? input[at] : 0;
  });
  ForEachSlot<kLeading>(tiling, p.shape.length,
                        [&](int j, int slot, int position, bool real, int64_t, auto) {
                          const Word word = codec.Encode(bits[j], position);
                          shared[slot] = real ? word : Words::Last();
                        });
  __syncthreads();

  Word words[kItems];
  Word* const own = shared + Padded(threadIdx.x * kItems);
#pragma unroll
  for (int j = 0; j < kItems; ++j) words[j] = own[j];
  SortRuns(words, tiling.levels, shared);
  __syncthreads();
#pragma unroll
  for (int j = 0; j < kItems; ++j) own[j] = words[j];
  __syncthreads();

  const auto source = [&](auto row_start, int position) {
    return row_start() + position * (kLeading ? p.shape.inner : 1);
  };
  if (!Words::kIndexed || p.values) {
    uint32_t unknown = 0;
    ForEachSlot<kLeading>(tiling, p.keep, [&](int j, int slot, int, bool real, int64_t at, auto) {
      const Decoded<Key> element = codec.Decode(shared[slot]);
      if (real) p.values.as<Key>()[at] = element.bits;
      if (real && !element.has_bits) unknown |= 1 << j;
    });
    if (unknown) {
      ForEachSlot<kLeading, 2>(
          tiling, p.keep, [&](int j, int slot, int, bool, int64_t at, auto row_start) {
            if (unknown >> j & 1)
              p.values.as<Key>()[at] =
                  __ldg(input + source(row_start, codec.Decode(shared[slot]).position));
          });
    }
  }
  if (!Words::kIndexed || !p.indices) return;
  const auto write = [&](auto* indices, auto label) {
    ForEachSlot<kLeading, kItems / 2>(
        tiling, p.keep, [&](int, int slot, int, bool real, int64_t at, auto row_start) {
          const int position = codec.Decode(shared[slot]).position;
          if (real) indices[at] = label(row_start, position);
        });
  };
  const auto itself = [](auto, int position) { return position; };
  if (labels) {
    write(p.indices.as<int32_t>(), [&](auto row_start, int position) {
      return __ldg(labels + source(row_start, position));
    });
  } else {
    p.indices.bytes == 4 ? write(p.indices.as<int32_t>(), itself)
                         : write(p.indices.as<int64_t>(), itself);
  }
}

template <typename Words>
void SortAs(const SortProblem& problem, const int32_t* labels, const Workers& workers) {
  const AxisShape shape = problem.shape;
  const bool leading = shape.inner > 1;
  const int levels = CeilLog2(shape.length);
  // Along a leading axis each thread loads from one row, so a tile has no more rows than threads.
  const int row_bits = std::max(levels, leading ? kItemBits : 0);
  workers.Launch(leading ? SortTiles<Words, true> : SortTiles<Words, false>,
                 {CeilDiv(shape.rows(), 1 << (kTileBits - row_bits)), kBlock,
                  Padded(1 << kTileBits) * int64_t{sizeof(typename Words::Word)}},
                 problem, {shape, shape.inner, levels, row_bits}, Words(problem), labels);
}

}  // namespace

void NetworkSort(const SortProblem& problem, const int32_t* labels, const Workers& workers) {
  VisitWidth(problem.dtype.bytes, [&]<typename Bits>() {
    const auto sort = [&]<bool kMerges>() {
      if constexpr (sizeof(Bits) >= 4) {
        if (!problem.indices)
          return SortAs<ValueWords<Signed<Bits>, kMerges>>(problem, labels, workers);
      }
      SortAs<IndexedWords<Signed<Bits>, kMerges>>(problem, labels, workers);
    };
    problem.merges() ? sort.template operator()<true>() : sort.template operator()<false>();
  });
}

}  // namespace numr
