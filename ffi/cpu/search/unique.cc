// The distinct values and their counts come from a tally if the keys' range is no longer than the
// row, and otherwise from sorting the values and compacting the starts of their runs.
//
// The inverse is a search for each element among the distinct values, and a value's first index is
// the least position that finds it. Nothing is argsorted, which keeps the scratch memory small.
#include <limits>
#include <optional>

#include "common/search_problems.h"
#include "common/sort_problem.h"
#include "cpu/fill.h"
#include "cpu/parallel.h"
#include "cpu/search/compact.h"
#include "cpu/search/table_search.h"
#include "cpu/search/tally.h"
#include "cpu/sort/key_codec.h"

namespace numr {
namespace {

constexpr int64_t kCyclesPerElement = 6;
// Beyond this, a tally misses the caches so often that sorting is faster.
constexpr uint64_t kLargestTally = 1 << 21;
// First indices are found in stretches of this many elements, when the inverse itself is not kept.
constexpr int64_t kStretch = 1 << 17;

template <typename Int, typename Index>
class RowUniquer {
 public:
  void Run(const UniqueProblem& problem, int64_t row, Workers workers) {
    problem_ = &problem;
    workers_ = workers;
    const int64_t length = problem.length, size = problem.size;
    input_ = problem.input.as<Int>() + row * length;
    counts_ = (problem.counts + row * size).template as<Index>();
    Int* const values = (problem.values + row * size).template as<Int>();
    Index* const inverse = (problem.inverse + row * length).template as<Index>();
    Index* const first_indices = (problem.first_indices + row * size).template as<Index>();

    // The inverse needs every distinct value, listed or not.
    limit_ = inverse ? length : values || first_indices || counts_ ? std::min(size, length) : 0;
    output_ = values && limit_ <= size ? values : nullptr;
    const std::optional<KeyCodec> codec = TallyCodec();
    const int64_t distinct = codec ? ByTally(*codec) : BySorting();
    const int64_t listed = std::min(distinct, size);

    if (problem.distinct) problem.distinct.as<Index>()[row] = distinct;
    if (values && values != distinct_) std::copy_n(distinct_, listed, values);
    if (inverse || (first_indices && size > 0)) {
      Locate(std::min(distinct, limit_), inverse, first_indices, listed);
    }
    if (listed == size) return;
    if (values) ParallelFill(values + listed, size - listed, values[0], workers);
    if (!problem.pad) return;
    if (first_indices)
      ParallelFill(first_indices + listed, size - listed, first_indices[0], workers);
    if (counts_) ParallelFill(counts_ + listed, size - listed, Index{}, workers);
  }

 private:
  // The map to bins, if a tally suits the row. It cannot tell which zero or NaN came first.
  std::optional<KeyCodec> TallyCodec() const {
    const int64_t length = problem_->length;
    const auto fits = [&](uint64_t span) {
      return span < kLargestTally && span * sizeof(uint32_t) < length * sizeof(Int);
    };
    if (length > std::numeric_limits<uint32_t>::max() ||
        !fits(LeastSpan(problem_->dtype, {}, Input::Of(input_), length)))
      return std::nullopt;
    const KeyCodec codec(problem_->dtype, {}, Survey::Of(Input::Of(input_), length, workers_));
    if (!fits(codec.significant_span()) || codec.loses_zero_signs() || codec.loses_nan_bits())
      return std::nullopt;
    return codec;
  }

  // These two list the first limit_ distinct values in distinct_, write the counts, and return the
  // number of distinct values.
  int64_t ByTally(const KeyCodec& codec) {
    const int64_t length = problem_->length, size = problem_->size,
                  bins = codec.significant_span() + 1;
    const Packing packing = codec.Fit<int32_t>(0);
    // A tag of the least word cancels the bias, and leaves the bare key.
    const auto source = [&](int64_t begin, int64_t count, uint32_t* keys) {
      codec.Encode<int32_t>(Input::Of(input_ + begin), count, packing, kLeastWord<int32_t>, 0,
                            reinterpret_cast<int32_t*>(keys));
    };
    distinct_ = output_ ? output_ : storage_.Reserve(std::min(limit_, bins));
    const uint32_t* const totals =
        tally_.Run(source, Ones(), length, bins, static_cast<uint32_t*>(nullptr),
                   2 * length * sizeof(Int) + 2 * kCacheLineBytes, workers_);
    const auto take = [&](int64_t rank, int64_t count, int64_t base, int32_t* keys) {
      const int64_t counted = counts_ ? std::min(count, size - rank) : 0;
      for (int64_t i = 0; i < counted; ++i) counts_[rank + i] = totals[base + keys[i]];
      for (int64_t i = 0; i < count; ++i) keys[i] += kLeastWord<int32_t> + int32_t(base);
      codec.Decode(keys, count, packing, Output::Of(distinct_ + rank));
    };
    return Compact(TestNonzero(reinterpret_cast<const int32_t*>(totals), -1), bins, limit_,
                   workers_.For(bins), take);
  }

  int64_t BySorting() {
    const int64_t length = problem_->length, size = problem_->size;
    const DType dtype = problem_->dtype;
    Int* const sorted = sorted_.Reserve(length);
    Sort({dtype, {}, {1, length, 1}, length, Input::Of(input_), Output::Of(sorted), {}}, workers_);

    // The sort is stable, so each run starts with the value's first occurrence.
    const KeyOrder<Int> key_of(dtype, {});
    const Int last_tying = problem_->equal_nan || !dtype.is_float()
                               ? std::numeric_limits<Int>::max()
                               : Int(dtype.largest_number);
    const auto starts_run = TestElements<1>(sorted + 1, [=](const Int* at) NUMR_INLINE_LAMBDA {
      const Vec<Int> key = key_of(Load(at));
      return GreaterBits(key, Min(key_of(Load(at - 1)), Splat(last_tying)));
    });
    distinct_ = output_ ? output_ : storage_.Reserve(limit_);
    if (limit_ > 0) distinct_[0] = sorted[0];
    // Rank r here is run r + 1. Counts hold the ends of the runs at first.
    const auto take = [&](int64_t rank, int64_t count, int64_t base, const int32_t* offsets) {
      const Int* const run_starts = sorted + 1 + base;
      const int64_t listed = std::min(count, limit_ - rank - 1),
                    counted = counts_ ? std::min(count, size - rank) : 0;
      for (int64_t i = 0; i < listed; ++i) distinct_[rank + 1 + i] = run_starts[offsets[i]];
      for (int64_t i = 0; i < counted; ++i) counts_[rank + i] = base + 1 + offsets[i];
    };
    const int64_t distinct = 1 + Compact(starts_run, length - 1, limit_, workers_, take);
    if (counts_) {
      if (distinct <= size) counts_[distinct - 1] = length;
      std::adjacent_difference(counts_, counts_ + std::min(distinct, size), counts_);
    }
    if (length >= kStretch) sorted_ = {};  // makes room for the search
    return distinct;
  }

  void Locate(int64_t known, Index* inverse, Index* first_indices, int64_t listed) {
    const int64_t length = problem_->length;
    const DType dtype = problem_->dtype;
    search_.Prepare({dtype, distinct_, known}, length, workers_);
    // NaNs that do not tie all find the first of them, and are then numbered in input order.
    const auto is_nan = [&](Int bits) {
      return (bits & dtype.nonzero_bits()) > dtype.largest_number;
    };
    const bool number_nans = dtype.is_float() && !problem_->equal_nan;
    int64_t nans_before = number_nans ? std::count_if(input_, input_ + length, is_nan) : 0;
    // Going backwards lets the first occurrence write last.
    for (int64_t end = length, begin; end > 0; end = begin) {
      begin = inverse ? 0 : std::max<int64_t>(end - kStretch, 0);
      Index* const found = inverse ? inverse : stretch_.Reserve(end - begin);
      search_.Search(input_ + begin, end - begin, false, Output::Of(found), workers_);
      for (int64_t i = end; number_nans && i-- > begin;) {
        if (is_nan(input_[i])) found[i - begin] += --nans_before;
      }
      Index unlisted;
      for (int64_t i = end; first_indices && i-- > begin;) {
        *(found[i - begin] < listed ? first_indices + found[i - begin] : &unlisted) = i;
      }
    }
  }

  const UniqueProblem* problem_;
  Workers workers_;
  const Int* input_;
  Index* counts_;
  int64_t limit_;
  Int* output_;  // the values output, if it has room for limit_ of them
  Int* distinct_;

  Tally<uint32_t> tally_;
  TableSearch<Int> search_;
  Scratch<Int> sorted_, storage_;
  Scratch<Index> stretch_;
};

}  // namespace

void Unique(const UniqueProblem& problem, const Workers& workers) {
  const int index_bytes = std::max({problem.first_indices.bytes, problem.inverse.bytes,
                                    problem.counts.bytes, problem.distinct.bytes, 4});
  VisitWidth(problem.dtype.bytes, [&]<typename Bits>() {
    VisitIndex(index_bytes, [&]<typename Index>() {
      using Uniquer = RowUniquer<Signed<Bits>, Index>;
      ParallelRows<Uniquer>(workers, problem.rows, kCyclesPerElement * problem.length + 1000,
                            [&](Uniquer& uniquer, int64_t row, Workers within) {
                              uniquer.Run(problem, row, within);
                            });
    });
  });
}

}  // namespace numr
