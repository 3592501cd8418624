// Top-k for a small k, where rows are short or interleaved: a team of 1 to 32 lanes takes each row.
//
// A lane holds its best words so far, sorted. It sorts as many new ones, keeps the better of each
// word and its mirror image among those, and merges what is left. Last, the lanes of a team do the
// same with each other's. No step depends on the data.
#include "cuda/sort/bitonic.cuh"

namespace numr {
namespace {

constexpr int kWarps = 4;       // whose results then fit in static shared memory
constexpr int kLeastBatch = 8;  // loads in flight
constexpr int kWarpBits = CeilLog2(kWarp);

struct Teams {
  int bits;  // the logarithm of a team's lanes
  Divisor<> inner;
  Divisor<int32_t> keep;
};

template <typename Word, int kHeld>
NUMR_DEVICE void Absorb(Word (&best)[kHeld], const Word (&others)[kHeld]) {
#pragma unroll
  for (int j = 0; j < kHeld; ++j) best[j] = Choose(best[j], others[kHeld - 1 - j], true);
  MergeInThread(best);
}

template <typename Key, int kHeld>
__global__ void __launch_bounds__(kWarps* kWarp)
    SelectInTeams(SortProblem p, IndexedWords<Key, false> codec, Teams teams) {
  using Word = IndexedWords<Key, false>::Word;
  constexpr int kBatch = std::max(kHeld, kLeastBatch);
  __shared__ Word results[kWarps][kWarp][kHeld | 1];  // an odd pitch spreads over the banks

  // Neighbouring lanes read neighbouring elements, be those in one row or in several.
  const bool leading = p.shape.inner > 1;
  const int lanes = 1 << teams.bits, rows_bits = kWarpBits - teams.bits;
  const int member_shift = leading ? rows_bits : 0, member = Lane() >> member_shift & (lanes - 1);
  const int team = Lane() >> (leading ? 0 : teams.bits) & ((1 << rows_bits) - 1);
  const int64_t first_row = GridThread() / kWarp << rows_bits;
  if (first_row >= p.shape.rows()) return;
  const int rows = std::min<int64_t>(p.shape.rows() - first_row, 1 << rows_bits);
  const auto [outer, column] = teams.inner.Divide(first_row + min(team, rows - 1));
  const Key* next = p.input.as<Key>() + outer * p.shape.slab() + member * p.shape.inner + column;
  const int64_t step = p.shape.inner << teams.bits;
  const int length = p.shape.length, k = p.keep;

  Word best[kHeld], words[kHeld];
  for (int first = 0; first < length; first += kBatch * lanes) {
    const auto position_of = [&](int j) { return first + member + j * lanes; };
    Key bits[kBatch];
#pragma unroll
    for (int j = 0; j < kBatch; ++j, next += step) bits[j] = position_of(j) < length ? *next : 0;
#pragma unroll
    for (int part = 0; part < kBatch; part += kHeld) {
      if (first + part * lanes >= length) break;
#pragma unroll
      for (int j = 0; j < kHeld; ++j) {
        const int position = position_of(part + j);
        words[j] = position < length ? codec.Encode(bits[part + j], position) : codec.Last();
      }
      SortInThread(words);
      if (first + part > 0) {
        Absorb(best, words);
      } else {
#pragma unroll
        for (int j = 0; j < kHeld; ++j) best[j] = words[j];
      }
    }
  }
  for (int distance = 1; distance < lanes; distance *= 2) {
#pragma unroll
    for (int j = 0; j < kHeld; ++j) words[j] = FromPartner(best[j], distance << member_shift);
    Absorb(best, words);
  }

  // By way of shared memory, so that neighbouring lanes write neighbouring elements too.
  auto& of_warp = results[Warp()];
  if (member == 0) {
#pragma unroll
    for (int j = 0; j < kHeld; ++j) of_warp[team][j] = best[j];
  }
  __syncwarp();
  const auto write = [&](int64_t at, Word word) {
    const Decoded<Key> element = codec.Decode(word);
    if (p.values) p.values.as<Key>()[at] = element.bits;
    if (p.indices) p.indices.as<int32_t>()[at] = element.position;
  };
  if (leading) {
    for (int rank = member; rank < k && team < rows; rank += lanes)
      write((outer * k + rank) * p.shape.inner + column, of_warp[team][rank]);
    return;
  }
  for (int i = Lane(); i < rows * k; i += kWarp) {
    const auto [row, rank] = teams.keep.Divide(i);
    write(first_row * k + i, of_warp[row][rank]);
  }
}

// More lanes read wider pieces of memory and fill the GPU with fewer rows, but have more to merge.
int TeamBits(AxisShape shape, int held) {
  constexpr int kLeastShare = 32, kLeastMerges = 8;  // for a lane, in elements and in lists of them
  const int share = std::max(kLeastShare, kLeastMerges * held);
  const int64_t wanted = std::max(kWarp / shape.inner, kResidentThreads / 2 / shape.rows());
  return std::min(CeilLog2(std::min(CeilDiv(shape.length, share), wanted)), kWarpBits);
}

template <typename Key, int kHeld = 1>
void SelectAs(const SortProblem& problem, const Workers& workers) {
  if constexpr (kHeld < MostHeldByLane(sizeof(Key))) {
    if (problem.keep > kHeld) return SelectAs<Key, 2 * kHeld>(problem, workers);
  }
  const int bits = TeamBits(problem.shape, kHeld);
  workers.Launch(SelectInTeams<Key, kHeld>,
                 {CeilDiv(problem.shape.rows() << bits, kWarps * kWarp), kWarps * kWarp}, problem,
                 IndexedWords<Key, false>(problem), {bits, problem.shape.inner, problem.keep});
}

}  // namespace

void TeamSelect(const SortProblem& problem, const Workers& workers) {
  VisitWidth(problem.dtype.bytes,
             [&]<typename Bits>() { SelectAs<Signed<Bits>>(problem, workers); });
}

}  // namespace numr
