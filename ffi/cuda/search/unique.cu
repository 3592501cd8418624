// The values are sorted, and the ends of their runs compacted. The sort is stable, so each run
// starts with its value's first occurrence. A long row is first tried as one with few values
// (few_values.cu), and those launches do nothing if that worked.
//
// As on the CPU, nothing is argsorted: the inverse is a search for each element among the distinct
// values, and a value's first index is the least position that finds it.
#include "cuda/search/compact.cuh"
#include "cuda/search/searchsorted.cuh"
#include "cuda/search/unique.cuh"
#include "cuda/sort/sort.cuh"

namespace numr {
namespace {

// It reads one element past each row.
template <typename Int>
struct EndsRun {
  static constexpr bool kLastPasses = true;
  struct Neighbours {
    Int own, next;
  };

  NUMR_DEVICE EndsRun InRow(int64_t row) const {
    return {sorted + row * length, length, order, nans_differ};
  }
  NUMR_DEVICE Neighbours Load(int64_t position) const {
    return {sorted[position], sorted[position + 1]};
  }
  NUMR_DEVICE bool operator()(Neighbours pair) const {
    if (!order.merges()) return pair.own != pair.next;
    const Int key = order.Merged(pair.own);
    return key != order.Merged(pair.next) || (nans_differ && key == order.nan());
  }

  const Int* sorted;
  int64_t length;
  KeyOrder<Int> order;
  bool nans_differ;
};

template <typename Int>
struct ListRuns {
  NUMR_DEVICE ListRuns InRow(int64_t row) const {
    return {sorted + row * length, length, listing.InRow(row)};
  }
  NUMR_DEVICE Int Fetch(Found end) const { return sorted[end.previous + 1]; }
  NUMR_DEVICE void Take(Found end, Int value) const {
    listing.Put(end.rank, value, end.position - end.previous);
  }
  NUMR_DEVICE void Pad(int64_t rank) const { listing.Pad(rank, __ldg(sorted)); }

  const Int* sorted;
  int64_t length;
  Listing listing;
};

template <typename Int>
struct IsNan {
  static constexpr bool kLastPasses = false;

  NUMR_DEVICE IsNan InRow(int64_t row) const { return {input + row * length, length, order}; }
  NUMR_DEVICE Int Load(int64_t position) const { return input[position]; }
  NUMR_DEVICE bool operator()(Int bits) const { return order.Merged(bits) == order.nan(); }

  const Int* input;
  int64_t length;
  KeyOrder<Int> order;
};

// NaNs that do not tie are the last values, in input order. All of them find the first in a search.
struct NumberNans {
  struct Row : SinkRow {
    NUMR_DEVICE void Take(Found nan, bool) const {
      inverse.PutIndex(nan.position, first + nan.rank),
          first_indices.PutIndex(first + nan.rank, nan.position);
    }

    int64_t first;
    List inverse, first_indices;
  };

  NUMR_DEVICE Row InRow(int64_t row) const {
    return {{},
            nans ? LoadIndex(distinct, row) - LoadIndex(nans, row) : 0,
            inverse.InRow(row),
            first_indices.InRow(row)};
  }

  Input distinct, nans;
  List inverse, first_indices;
};

struct PadFirstIndices {
  static constexpr int kEach = 4;

  NUMR_DEVICE void operator()(int64_t i) const {
    const auto [row, rank] = size.Divide(i);
    if (rank >= LoadIndex(distinct, row))
      StoreIndex(first_indices, i, LoadIndex(first_indices, i - rank));
  }

  Input distinct;
  Output first_indices;
  Divisor<> size;
};

template <typename Int>
void UniqueAs(UniqueProblem p, const Workers& workers) {
  const int index_bytes = p.length >> 31 ? 8 : 4;
  const KeyOrder<Int> order(p.dtype, {});
  const bool nans_differ = p.dtype.is_float() && !p.equal_nan;
  const int64_t listed = std::min(p.size, p.length);
  if (!p.distinct) p.distinct = workers.Take(p.rows, index_bytes);

  // The inverse needs every distinct value, listed or not.
  const int64_t known = p.inverse ? p.length : p.first_indices ? listed : 0;
  const Output table = workers.Take(p.rows * known, sizeof(Int));
  const Listing listing{{p.values, p.size}, {table, known}, {p.counts, p.size}};
  const Condition needed = ListFewValues(p, listing, workers);
  Int* const sorted = workers.Take<Int>(p.rows * p.length + 1);
  SortWithLabels({p.dtype, {}, {p.rows, p.length, 1}, p.length, p.input, Output::Of(sorted), {}},
                 nullptr, needed, workers);
  Compact(p.rows, p.length, EndsRun<Int>{sorted, p.length, order, nans_differ},
          ListRuns<Int>{sorted, p.length, listing}, std::max(listing.padded(), known),
          listing.padded(), p.distinct, workers, needed);
  if (known == 0) return;

  workers.Fill(p.first_indices.data, 0xff, p.rows * p.size * p.first_indices.bytes);
  const int64_t grid[] = {p.rows, p.length}, column[] = {p.rows, 1};
  const Dims operands[] = {column, grid};
  SearchSorted({p.dtype, false, table, p.input, {}, known, known, p.inverse},
               {p.distinct, p.first_indices, p.size, p.length}, Broadcast(grid, operands), workers);
  if (nans_differ) {
    const IsNan<Int> is_nan{p.input.as<Int>(), p.length, order};
    const Output nans = workers.Take(p.rows, index_bytes);
    NumberNans sink{p.distinct, {}, {p.inverse, p.length}, {p.first_indices, p.size}};
    Compact(p.rows, p.length, is_nan, sink, 0, 0, nans, workers);  // only counts them
    sink.nans = nans;
    Compact(p.rows, p.length, is_nan, sink, p.length, 0, {}, workers);
  }
  if (p.first_indices && p.pad)
    ForEach(workers, p.rows * p.size, PadFirstIndices{p.distinct, p.first_indices, p.size});
}

}  // namespace

void Unique(const UniqueProblem& problem, const Workers& workers) {
  if (problem.rows == 0) return;
  VisitWidth(problem.dtype.bytes,
             [&]<typename Bits>() { UniqueAs<Signed<Bits>>(problem, workers); });
}

}  // namespace numr
