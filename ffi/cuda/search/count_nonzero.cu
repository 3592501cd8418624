// A team of lanes counts a span of a contiguous row, 16 bytes at a time. Along a leading axis, a
// thread counts every nth element of a few adjacent rows. Rows that are shared out get their counts
// by atomic additions.
#include "common/search_problems.h"
#include "cuda/indexing.cuh"

namespace numr {
namespace {

NUMR_DEVICE void AddCount(Output counts, int64_t row, int64_t count, bool alone) {
  if (alone) return StoreIndex(counts, row, count);
  counts.bytes == 4 ? AtomicAdd(counts.as<int32_t>() + row, count)
                    : AtomicAdd(counts.as<int64_t>() + row, count);
}

// Counts the elements of a 32-bit word at once, if they are narrower.
template <typename Bits>
NUMR_DEVICE int CountPack(const Bits* at, Bits mask) {
  using Word = Unsigned<WideKey<Bits>>;
  constexpr Word kOnes = ~Word{0} / Bits(~Bits{0}), kHigh = kOnes << (kBitsOf<Bits> - 1);
  const Pack<Word> pack = *reinterpret_cast<const Pack<Word>*>(at);
  int count = 0;
  for (Word word : pack.at) {
    word &= mask * kOnes;
    count += sizeof(Bits) < 4 ? __popc((((word & ~kHigh) + ~kHigh) | word) & kHigh) : word != 0;
  }
  return count;
}

template <typename Bits>
__global__ void __launch_bounds__(kBlock)
    CountAlongRows(const Bits* input, Bits mask, AxisShape shape, int team_bits, Divisor<> spans,
                   int64_t span_size, Output counts) {
  constexpr int kPack = kPackBytes / sizeof(Bits);
  const int team = 1 << team_bits, member = threadIdx.x & (team - 1);
  const auto [row, span] = spans.Divide(GridThread() >> team_bits);
  int64_t count = 0;
  if (row < shape.outer) {
    input += row * shape.length + span * span_size;
    const int64_t size = std::min(span_size, shape.length - span * span_size);
    const int head =
        std::min<int64_t>(size, -reinterpret_cast<uintptr_t>(input) % kPackBytes / sizeof(Bits));
    const int64_t end = size - (size - head) % kPack;
    for (int i = member; i < head; i += team) count += (input[i] & mask) != 0;
#pragma unroll 4
    for (int64_t i = head + member * kPack; i < end; i += team * kPack)
      count += CountPack(input + i, mask);
    for (int64_t i = end + member; i < size; i += team) count += (input[i] & mask) != 0;
  }
  count = TeamSum(count, team);
  if (row < shape.outer && member == 0) AddCount(counts, row, count, spans.value() == 1);
}

// The shape counts in packs of kRows.
template <typename Bits, int kRows>
__global__ void __launch_bounds__(kBlock)
    CountAcrossRows(const Pack<Bits, kRows>* input, Bits mask, AxisShape shape, SpanOrder order,
                    Output counts) {
  const auto place = order(GridThread());
  const int64_t spans = order.spans.value();
  uint32_t totals[kRows] = {};
  if (place.outer < shape.outer) {
    input += place.Start(shape);
#pragma unroll 8
    for (int64_t i = place.span; i < shape.length; i += spans) {
      const Pack<Bits, kRows> pack = input[i * shape.inner];
      for (int j = 0; j < kRows; ++j) totals[j] += (pack.at[j] & mask) != 0;
    }
  }
  // With few rows, so many atomic additions would queue at each count that lanes first add theirs.
  const bool crowded = spans > 1 && shape.inner < kWarp;
  const uint32_t peers = crowded ? __match_any_sync(kAllLanes, place.row) : 1u << Lane();
  for (int j = 0; j < kRows; ++j) {
    if (crowded) totals[j] = __reduce_add_sync(peers, totals[j]);
    if (place.outer < shape.outer && LanesBefore(peers) == 0)
      AddCount(counts, place.row * kRows + j, totals[j], spans == 1);
  }
}

template <typename Bits>
void CountAs(Bits mask, AxisShape shape, const Bits* input, Output counts, const Workers& workers) {
  constexpr int64_t kLeastLoads = 8;  // by a thread
  const auto share_out = [&](int64_t spans) {
    if (spans > 1) workers.Fill(counts.data, 0, shape.rows() * counts.bytes);
  };
  if (shape.inner == 1) {
    const int64_t packs = shape.length * sizeof(Bits) / kPackBytes;
    const int team_bits = std::min(CeilLog2(packs / 4), CeilLog2(kWarp));
    const Spans spans(shape.outer, shape.length, 2 * kResidentThreads / kWarp,
                      kLeastLoads * kWarp * kPackBytes / sizeof(Bits));
    share_out(spans.count);
    return workers.Launch(CountAlongRows<Bits>,
                          {CeilDiv(shape.outer * spans.count << team_bits, kBlock)}, input, mask,
                          shape, team_bits, spans.count, spans.size, counts);
  }
  const auto across = [&]<int kRows>(const Pack<Bits, kRows>* packs) {
    const AxisShape packed{shape.outer, shape.length, shape.inner / kRows};
    // The last term keeps a warp's sum within 32 bits.
    const int64_t spans =
        std::max(std::min(kResidentThreads / packed.rows(), shape.length / kLeastLoads),
                 (shape.length >> 26) + 1);
    share_out(spans);
    workers.Launch(CountAcrossRows<Bits, kRows>, {CeilDiv(packed.rows() * spans, kBlock)}, packs,
                   mask, packed, {spans, packed.inner}, counts);
  };
  constexpr int kPerWord = std::max<int>(4 / sizeof(Bits), 1);
  shape.inner % kPerWord == 0 && IsPackAligned(input)
      ? across(reinterpret_cast<const Pack<Bits, kPerWord>*>(input))
      : across(reinterpret_cast<const Pack<Bits, 1>*>(input));
}

}  // namespace

void CountNonzero(DType dtype, AxisShape shape, Input input, Output counts,
                  const Workers& workers) {
  if (shape.rows() == 0) return;
  VisitWidth(dtype.bytes, [&]<typename Bits>() {
    CountAs<Bits>(dtype.nonzero_bits(), shape, input.as<Bits>(), counts, workers);
  });
}

}  // namespace numr
