// Counts and integer weights are tallied as they are (tally.cuh). Float sums would depend on the
// order of the atomics, so they are taken in fixed point: one tally finds each bin's greatest
// exponent, and a second adds the weights as integers scaled to that.
#include <limits>

#include "cuda/search/tally.cuh"

namespace numr {
namespace {

// In shared memory, a 64-bit addition would be a loop of compare-and-swap.
NUMR_DEVICE void AddShared(uint32_t* cell, uint32_t term) { atomicAdd(cell, term); }
NUMR_DEVICE void AddShared(uint64_t* cell, uint64_t term) {
  uint32_t* const halves = reinterpret_cast<uint32_t*>(cell);
  const uint32_t low = term, sum = low ? atomicAdd(halves, low) + low : 0;
  if (const uint32_t high = (term >> 32) + (sum < low)) atomicAdd(halves + 1, high);
}

// Sums are unsigned, so that they wrap as XLA's do.
template <typename CellType, typename TotalType>
struct Sums {
  using Cell = CellType;
  using Total = TotalType;

  NUMR_DEVICE static void Combine(Cell* cell, Cell term) { AddShared(cell, term); }
  NUMR_DEVICE static void Flush(Total* total, Cell cell) {
    if (cell) AtomicAdd(total, cell);
  }
};

template <typename Total>
struct Ones : Sums<uint32_t, Total> {
  NUMR_DEVICE bool Weight(int64_t) const { return true; }
  NUMR_DEVICE uint32_t Term(bool, int64_t) const { return 1; }
};

template <typename Bits>
struct Integers : Sums<Bits, Bits> {
  NUMR_DEVICE Bits Weight(int64_t i) const { return weights[i]; }
  NUMR_DEVICE Bits Term(Bits weight, int64_t) const { return weight; }

  const Bits* weights;
};

// A bin's scale is its greatest biased exponent, or one of three greater codes.
template <typename T>
struct Float {
  using Bits = Unsigned<WideKey<T>>;
  static constexpr DType kType = kFloatDType<T>;
  static constexpr int kMantissaBits = kType.mantissa_bits;
  static constexpr Bits kSign = kType.sign_bit(), kLargest = kType.largest_number;
  static constexpr uint32_t kInfinity = kLargest >> kMantissaBits, kMinusInfinity = kInfinity + 1,
                            kNan = kInfinity + 2;

  NUMR_DEVICE static uint32_t Scale(Bits bits) {
    const Bits magnitude = bits & ~kSign;
    return magnitude > kLargest         ? kNan
           : bits == (kLargest | kSign) ? kMinusInfinity
                                        : max(uint32_t(magnitude >> kMantissaBits), 1u);
  }
};

template <typename T>
struct Scales {
  using Cell = uint32_t;
  using Total = Float<T>::Bits;

  NUMR_DEVICE Total Weight(int64_t i) const { return weights[i]; }
  NUMR_DEVICE static Cell Term(Total weight, int64_t) { return Float<T>::Scale(weight); }
  NUMR_DEVICE static void Combine(Cell* cell, Cell term) { atomicMax(cell, term); }
  NUMR_DEVICE static void Flush(Total* total, Cell cell) {
    if (cell > __ldcg(total))
      atomicMax(reinterpret_cast<Atomic<Total>*>(total), Atomic<Total>(cell));
  }

  const Total* weights;
};

// Each limb takes `limb_bits` of a weight, the highest first, and has room above for all carries.
template <typename T, int kLimbs>
struct FixedPoint {
  using F = Float<T>;
  using Bits = F::Bits;
  using Cell = Pack<uint64_t, kLimbs>;
  using Total = Cell;
  static constexpr int kEach = 4;

  NUMR_DEVICE Bits Weight(int64_t i) const { return weights[i]; }

  NUMR_DEVICE Cell Term(Bits weight, int64_t bin) const {
    const int scale = __ldg(scales + bin), own = F::Scale(weight);
    Cell term{};
    if (scale >= int{F::kInfinity}) {
      term.at[0] = own == F::kInfinity;  // to tell whether both infinities occur
      return term;
    }
    const uint64_t mantissa = (weight & ~F::kSign) - (uint64_t(own - 1) << F::kMantissaBits);
    for (int limb = 0; limb < kLimbs; ++limb) {
      const int shift = (limb + 1) * limb_bits - (F::kMantissaBits + 1) - (scale - own);
      const uint64_t shifted = abs(shift) >= 64 ? 0
                               : shift < 0      ? mantissa >> -shift
                                                : mantissa << shift;
      const uint64_t part = shifted & ((uint64_t{1} << limb_bits) - 1);
      term.at[limb] = weight & F::kSign ? -part : part;
    }
    return term;
  }

  NUMR_DEVICE static void Combine(Cell* cell, Cell term) {
    for (int limb = 0; limb < kLimbs; ++limb) AddShared(cell->at + limb, term.at[limb]);
  }
  NUMR_DEVICE static void Flush(Total* total, Cell cell) {
    for (int limb = 0; limb < kLimbs; ++limb)
      Sums<uint64_t, uint64_t>::Flush(total->at + limb, cell.at[limb]);
  }

  // Replaces a bin's scale with its sum.
  NUMR_DEVICE void operator()(int64_t bin) const {
    constexpr int kBias = std::numeric_limits<T>::max_exponent - 1;
    const uint32_t scale = scales[bin];
    __int128 sum = 0;
    for (const uint64_t limb : sums[bin].at) sum = (sum << limb_bits) + int64_t(limb);
    T total = sum ? ldexp(double(sum), int(scale) - kBias + 1 - kLimbs * limb_bits) : 0;
    if (scale >= F::kInfinity)
      total = scale == F::kInfinity                ? INFINITY
              : scale == F::kMinusInfinity && !sum ? -INFINITY
                                                   : NAN;
    reinterpret_cast<T*>(scales)[bin] = total;
  }

  const Bits* weights;
  Bits* scales;
  const Total* sums;
  int limb_bits;
};

template <typename T, int kLimbs>
void SumFloats(const BincountProblem& p, const Broadcast& batch, const Workers& workers) {
  using Bits = Float<T>::Bits;
  const int64_t bins = batch.size() * p.bins;
  auto* const sums = workers.Take<Pack<uint64_t, kLimbs>>(bins);
  const FixedPoint<T, kLimbs> terms{p.weights.as<Bits>(), p.totals.as<Bits>(), sums,
                                    62 - CeilLog2(p.length)};
  Tally(p, batch, Scales<T>{terms.weights}, terms.scales, workers);
  Tally(p, batch, terms, sums, workers);
  ForEach(workers, bins, terms);
}

}  // namespace

void Bincount(const BincountProblem& p, const Broadcast& batch, const Workers& workers) {
  if (batch.size() * p.bins == 0) return;
  if (p.weights && p.dtype.is_float()) {
    // Up to this length, what one limb drops of all the terms is under float32's rounding. With
    // more bins than terms, a second limb would take too much memory.
    constexpr int64_t kLongestForOneLimb = 1 << 19;
    if (p.dtype.bytes == 8) return SumFloats<double, 2>(p, batch, workers);
    return p.length <= std::max(kLongestForOneLimb, p.bins)
               ? SumFloats<float, 1>(p, batch, workers)
               : SumFloats<float, 2>(p, batch, workers);
  }
  VisitIndex(p.dtype.bytes, [&]<typename Index>() {
    using Bits = Unsigned<Index>;
    p.weights
        ? Tally(p, batch, Integers<Bits>{{}, p.weights.as<Bits>()}, p.totals.as<Bits>(), workers)
        : Tally(p, batch, Ones<Bits>(), p.totals.as<Bits>(), workers);
  });
}

}  // namespace numr
