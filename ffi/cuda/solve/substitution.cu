// Substitution in a large triangle, in one launch. Each block takes 64 rows. It multiplies their
// tiles by the parts of the solution as earlier blocks publish them, always with the next tile in
// flight, and then one warp solves the diagonal tile. So the whole GPU reads the matrix, and only
// that last step and the hand-over are serial.
#include "cuda/solve/solve.cuh"

namespace numr {
namespace {

constexpr int kTile = 2 * kWarp, kItems = kTile * kTile / kBlock, kParts = kBlock / kTile;
// Blocks that are not next in line poll this rarely, so as not to delay the one that is.
constexpr int kPauseNanoseconds = 500;

// An element of the solution. Each 32 bits of it travel with a flag, so no fence is needed.
template <typename T>
struct Mailbox {
  static constexpr int kWords = sizeof(T) / 4;
  using Words = Pack<uint32_t, kWords>;

  NUMR_DEVICE void Post(T value) {
    const Words parts = std::bit_cast<Words>(value);
    for (int i = 0; i < kWords; ++i) slots[i] = uint64_t{1} << 32 | parts.at[i];
  }
  NUMR_DEVICE T Await(bool urgently) const {
    for (Words parts;; __nanosleep(urgently ? 0 : kPauseNanoseconds)) {
      bool posted = true;
      for (int i = 0; i < kWords; ++i) {
        const uint64_t slot = slots[i];
        parts.at[i] = slot, posted &= slot >> 32;
      }
      if (posted) return std::bit_cast<T>(parts);
    }
  }

  volatile uint64_t slots[kWords];
};

// `mail` is [system][row], and `ticket` hands out the blocks in order, so those waited for are
// running.
template <typename T, bool kTransposed>
__global__ void __launch_bounds__(kBlock)
    SubstituteTiles(SolveProblem p, const __grid_constant__ DeviceBroadcast<> batch,
                    Divisor<> sides, Divisor<> tiles, Mailbox<T>* mail, uint32_t* ticket) {
  __shared__ T known[2][kTile];
  __shared__ T partial[kParts][kTile];
  __shared__ uint32_t number;
  T(*const diagonal)[kTile + 1] = DynamicShared<T[kTile + 1]>();
  T(*const products)[kTile + 1] = diagonal + kTile;
  if (threadIdx.x == 0) number = atomicAdd(ticket, 1);
  __syncthreads();
  const auto [of_side, side] = sides.Divide(number);
  const auto [item, tile] = tiles.Divide(of_side);
  const auto items = batch(item);
  const int64_t n = p.rows, first = tile * kTile;
  const int size = std::min<int64_t>(n - first, kTile);
  mail += (item * p.right_sides + side) * n;

  // Read backwards, an upper triangle is a lower one.
  const int direction = p.lower != kTransposed ? 1 : -1;
  const T* const a = p.a.as<T>() + items.of[0] * n * n + (direction > 0 ? 0 : n * n - 1);
  const auto side_offset = [&](int64_t i) {
    return (direction > 0 ? i : n - 1 - i) * p.right_sides + side;
  };
  // Neighbouring threads take neighbours in memory.
  const int near = threadIdx.x % kTile, far = threadIdx.x / kTile;
  const auto row = [&](int j) { return kTransposed ? near : far + j * kParts; };
  const auto column = [&](int j) { return kTransposed ? far + j * kParts : near; };
  T next[kItems], sums[kItems] = {};
  const auto load = [&](int64_t left) {
#pragma unroll
    for (int j = 0; j < kItems; ++j) {
      const int64_t i = first + row(j), k = left + column(j);
      next[j] = i < n && k <= i ? a[direction * (kTransposed ? k * n + i : i * n + k)] : 0;
    }
  };

  load(first);
#pragma unroll
  for (int j = 0; j < kItems; ++j) diagonal[row(j)][column(j)] = next[j];
  if (tile > 0) load(0);
  __syncthreads();
  // Lane l of the first warp solves for rows l and l + kWarp.
  T own[2], scales[2];
  for (int half = 0; half < 2; ++half) {
    const int i = Lane() + half * kWarp;
    own[half] = Warp() == 0 && i < size
                    ? p.b.as<T>()[items.of[1] * n * p.right_sides + side_offset(first + i)]
                    : 0;
    scales[half] = p.unit_diagonal || i >= size ? 1 : 1 / diagonal[i][i];
  }

  for (int64_t earlier = 0; earlier < tile; ++earlier) {
    T current[kItems];
#pragma unroll
    for (int j = 0; j < kItems; ++j) current[j] = next[j];
    if (earlier + 1 < tile) load((earlier + 1) * kTile);
    if (threadIdx.x < kTile)
      known[earlier % 2][threadIdx.x] =
          mail[earlier * kTile + threadIdx.x].Await(earlier + 1 == tile);
    __syncthreads();
#pragma unroll
    for (int j = 0; j < kItems; ++j) sums[j] += current[j] * known[earlier % 2][column(j)];
  }
#pragma unroll
  for (int j = 0; j < kItems; ++j) products[row(j)][column(j)] = sums[j];
  __syncthreads();
  T sum = 0;
#pragma unroll
  for (int j = 0; j < kItems; ++j) sum += products[near][far + j * kParts];
  partial[far][near] = sum;
  __syncthreads();
  if (Warp() > 0) return;

  for (int half = 0; half < 2; ++half) {
    for (const auto& part : partial) own[half] -= part[Lane() + half * kWarp];
  }
  const auto solve = [&](auto finished) {
#pragma unroll
    for (int k = 0; k < kTile; ++k) {
      const T x = FromLane(finished(k / kWarp), k % kWarp);
#pragma unroll
      for (int half = k / kWarp; half < 2; ++half) {
        if (Lane() + half * kWarp > k) own[half] -= diagonal[Lane() + half * kWarp][k] * x;
      }
    }
    for (int half = 0; half < 2; ++half) own[half] = finished(half);
  };
  // Dividing is slower, but the reciprocal of a subnormal may overflow.
  if (Ballot(isinf(scales[0]) || isinf(scales[1]))) {
    solve([&](int half) {
      return own[half] / diagonal[Lane() + half * kWarp][Lane() + half * kWarp];
    });
  } else {
    solve([&](int half) { return own[half] * scales[half]; });
  }
  for (int half = 0; half < 2; ++half) {
    const int64_t i = first + Lane() + half * kWarp;
    if (i >= n) return;
    mail[i].Post(own[half]);
    p.x.as<T>()[item * n * p.right_sides + side_offset(i)] = own[half];
  }
}

}  // namespace

template <typename T>
void SubstituteByBlocks(const SolveProblem& p, const Broadcast& batch, const Workers& workers) {
  const Workers::Scope scope(workers);
  const int64_t systems = batch.size() * p.right_sides, tiles = CeilDiv(p.rows, kTile);
  Mailbox<T>* const mail = workers.TakeZeros<Mailbox<T>>(systems * p.rows + 1);
  workers.Launch(p.transposed ? SubstituteTiles<T, true> : SubstituteTiles<T, false>,
                 {systems * tiles, kBlock, 2 * kTile * (kTile + 1) * sizeof(T)}, p, batch,
                 p.right_sides, tiles, mail, reinterpret_cast<uint32_t*>(mail + systems * p.rows));
}

template void SubstituteByBlocks<float>(const SolveProblem&, const Broadcast&, const Workers&);
template void SubstituteByBlocks<double>(const SolveProblem&, const Broadcast&, const Workers&);

}  // namespace numr
