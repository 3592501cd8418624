// Compaction (compact.cuh) finds the flat positions, and each is unravelled as it is written.
#include "cuda/search/compact.cuh"
#include "cuda/search/unravel.cuh"

namespace numr {
namespace {

template <typename Bits>
struct IsNonzero {
  struct Row {
    static constexpr bool kLastPasses = false;

    NUMR_DEVICE Bits Load(int64_t position) const { return input[position]; }
    NUMR_DEVICE bool operator()(Bits bits) const { return bits & mask; }

    const Bits* input;
    Bits mask;
  };

  NUMR_DEVICE Row InRow(int64_t row) const { return {input + batch(row).of[0] * length, mask}; }

  const Bits* input;
  Bits mask;
  int64_t length;
  DeviceBroadcast<> batch;
};

template <typename Index>
struct WriteCoordinates {
  struct Row : SinkRow {
    NUMR_DEVICE void Take(Found found, bool) const {
      out.Unravel(found.position, extents, first + found.rank);
    }
    NUMR_DEVICE void Pad(int64_t rank) const {
      for (int axis = 0; axis < out.rank(); ++axis)
        out.Store(axis, first + rank, __ldg(fills + axis));
    }

    const DeviceCoordinates<Index>& out;
    const Index *extents, *fills;
    int64_t first;
  };

  NUMR_DEVICE Row InRow(int64_t row) const {
    const auto items = batch(row);
    return {
        {}, out, extents + items.of[1] * out.rank(), fills + items.of[2] * out.rank(), row * size};
  }

  DeviceCoordinates<Index> out;
  const Index *extents, *fills;
  int64_t size;
  DeviceBroadcast<> batch;
};

template <typename Index>
void NonzeroAs(const NonzeroProblem& p, const Broadcast& batch, const Workers& workers) {
  const DeviceCoordinates<Index> out(p.coordinates);
  VisitWidth(p.dtype.bytes, [&]<typename Bits>() {
    Compact(batch.size(), p.length,
            IsNonzero<Bits>{p.input.as<Bits>(), Bits(p.dtype.nonzero_bits()), p.length, batch},
            WriteCoordinates<Index>{out, p.extents.as<Index>(), p.fills.as<Index>(), p.size, batch},
            p.size, p.pad ? p.size : 0, p.counts, workers);
  });
}

}  // namespace

void Nonzero(const NonzeroProblem& problem, const Broadcast& batch, const Workers& workers) {
  if (batch.size() == 0) return;
  VisitIndex(problem.extents.bytes,
             [&]<typename Index>() { NonzeroAs<Index>(problem, batch, workers); });
}

}  // namespace numr
