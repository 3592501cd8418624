// Chooses how to sort, and connects that algorithm to the input and outputs:
//
//   tiny problems         rank_sort       counting each element's rank
//   rows in order         presorted       a copy
//   short rows            lane_sort       a network, one row per SIMD lane
//   few possible keys     counting_sort   a histogram
//   few distinct values   hash_sort       a hash table of counts
//   one frequent key      common_key      a split around it, and then as below
//   other rows            bucket_sort     distribution into buckets across threads, and then
//                         cell_sort       distribution within the cache
//
// A leading axis is cut into tiles of columns that fit the cache. The lane sorter takes these as
// they are; for the others each tile is transposed.
#include <vector>

#include "common/sort_problem.h"
#include "cpu/gather.h"
#include "cpu/parallel.h"
#include "cpu/sort/bucket_sort.h"
#include "cpu/sort/counting_sort.h"
#include "cpu/sort/hash_sort.h"
#include "cpu/sort/key_codec.h"
#include "cpu/sort/lane_sort.h"
#include "cpu/sort/network.h"
#include "cpu/sort/presorted.h"
#include "cpu/sort/rank_sort.h"
#include "cpu/sort/ties.h"
#include "cpu/transpose.h"

namespace numr {
namespace {

constexpr int64_t kCyclesPerElement = 6;
// Short rows go through all their stages in blocks of about this many elements, in the L1 cache.
constexpr int64_t kLaneBlock = 2048;

int TagBits(const SortProblem& problem) {
  return problem.indices ? std::bit_width(uint64_t(problem.shape.length - 1)) : 0;
}

// A network's cost per element grows with the row, and is shared by as many rows as fill its lanes.
bool SuitsLanes(const SortProblem& problem, Workers workers) {
  // Where it meets the cell sorter's, for 32- and 64-bit words. One byte is soon cheaper to count.
  constexpr int64_t kLongestNarrow = kVectorBytes == 16 ? 256 : 4096;
  constexpr int64_t kLongestWide = kVectorBytes == 16 ? 32 : 16 * kVectorBytes;
  constexpr int64_t kLongestOfBytes = 512;
  const bool wide = problem.dtype.bytes == 8 && !problem.indices;
  const int64_t lanes = wide ? kLanes<int64_t> : kLanes<int32_t>;
  const int64_t longest = wide                       ? kLongestWide
                          : problem.dtype.bytes == 1 ? std::min(kLongestOfBytes, kLongestNarrow)
                                                     : kLongestNarrow;
  const int64_t rows = problem.shape.rows();
  const bool filled = 4 * rows >= 3 * RoundUp(rows, lanes);
  const bool idles_workers = 4 * rows < 3 * lanes * workers.count();
  return problem.shape.length <= (!filled         ? std::min<int64_t>(longest, 128)
                                  : idles_workers ? longest / 2
                                                  : longest);
}

// Turns sorted words into the outputs from `offset` on. `shape` is that of the words.
template <typename Word>
void Emit(const SortProblem& problem, const KeyCodec& codec, Packing packing, AxisShape shape,
          int64_t offset, const Word* words) {
  const Word tag_mask = TagMask<Word>(packing.tag_bits);
  const auto tag_of = [tag_mask](Word word) { return word & tag_mask; };
  const int64_t count = shape.size();
  if (problem.values && codec.IsExact(packing)) {
    codec.Decode(words, count, packing, problem.values + offset);
  } else if (problem.values) {
    VisitWidth(problem.dtype.bytes, [&]<typename Bits>() {
      GatherAlongRows(problem.input.as<Bits>(), problem.shape, words, shape.length, tag_of,
                      problem.values.as<Bits>() + offset);
    });
  }
  if (!problem.indices) return;
  VisitIndex(problem.indices.bytes, [&]<typename Index>() {
    Index* const indices = problem.indices.as<Index>() + offset;
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) indices[i] = tag_of(words[i]);
  });
}

// One thread's algorithms for one word type, with the memory that they reuse from row to row.
template <typename Word>
class WordSorter {
 public:
  void SortShortRows(const SortProblem& problem, const KeyCodec& codec) {
    const AxisShape shape = problem.shape;
    const Packing packing = codec.Fit<Word>(TagBits(problem));
    const bool exact = codec.IsExact(packing);
    Word* const words = words_.Reserve(lanes_.Capacity(shape));
    codec.Encode<Word>(problem.input, shape.size(), packing, 0, 0, words);

    // With dropped bits, a word past the last kept one may yet outrank it, if the two tie.
    AxisShape sorted = problem.output_shape();
    if (!exact) {
      const int64_t prefix = std::bit_ceil(std::max<uint64_t>(problem.keep + 2, kNetworkBlock));
      sorted.length = std::min(prefix, shape.length);
    }
    Word* const out = sorted == shape ? words : kept_.Reserve(lanes_.Capacity(shape));
    lanes_.Sort(words, shape, packing.tag_bits, sorted.length, out);
    if (!exact && sorted != shape && TieReachesEnd(out, sorted, problem.keep, packing)) {
      sorted = shape;
      lanes_.Sort(words, shape, packing.tag_bits, sorted.length, out);
    }
    if (!exact) BreakPrefixTies(problem, codec, packing, sorted, out);

    const AxisShape kept = problem.output_shape();
    Word* const result = kept == sorted ? out
                         : out == words ? kept_.Reserve(lanes_.Capacity(shape))
                                        : words;
    for (int64_t o = 0; kept != sorted && o < kept.outer; ++o) {
      for (int64_t i = 0; i < kept.slab(); i += kLanes<Word>) {
        Store(result + o * kept.slab() + i, Load(out + o * sorted.slab() + i));
      }
    }
    Emit(problem, codec, packing, kept, 0, result);
    if (problem.values && exact) RestoreTiedBits(problem, codec, Workers());
  }

  void SortRow(const SortProblem& problem, const KeyCodec& codec, Workers workers) {
    const int64_t length = problem.shape.length;
    const Packing packing = codec.Fit<Word>(TagBits(problem));
    const auto source = [&](int64_t begin, int64_t count, Word* words) {
      const Word step = packing.tag_bits != 0;
      codec.Encode<Word>(problem.input + begin, count, packing, begin * step, step, words);
    };
    const auto sink = [&](int64_t begin, int64_t count, Word* words) {
      if (begin >= problem.keep) return;
      if (!codec.IsExact(packing)) BreakPrefixTies(problem, codec, packing, {1, count, 1}, words);
      Emit(problem, codec, packing, {1, std::min(count, problem.keep - begin), 1}, begin, words);
    };
    // The output that Emit writes last can hold the words until then.
    const Output last = problem.indices ? problem.indices : problem.values;
    const bool fits = last.bytes == sizeof(Word) && problem.keep == length;
    buckets_.Sort({length, codec.Range<Word>(packing), packing.tag_bits, source, sink},
                  fits ? last.as<Word>() : nullptr, workers);
    if (problem.values && codec.IsExact(packing)) RestoreTiedBits(problem, codec, workers);
  }

 private:
  static bool TieReachesEnd(const Word* words, AxisShape shape, int64_t keep, Packing packing) {
    bool tie = false;
    for (int64_t o = 0; o < shape.outer; ++o, words += shape.slab()) {
      for (int64_t c = 0; c < shape.inner; ++c) {
        const Word last_kept = words[(keep - 1) * shape.inner + c];
        tie |= (last_kept ^ words[(shape.length - 1) * shape.inner + c]) >> packing.tag_bits == 0;
      }
    }
    return tie;
  }

  Scratch<Word> words_, kept_;
  LaneSorter<Word> lanes_;
  BucketSorter<Word> buckets_;
};

class Sorter {
 public:
  void SortShortRows(const SortProblem& problem) {
    if (SortIfAllPresorted(problem)) return;
    const KeyCodec codec(problem.dtype, problem.order,
                         Survey::Of(problem.input, problem.shape.size()));
    // Beside a short row's tag, 32 bits hold enough of any key to make ties rare.
    problem.indices || codec.significant_bits() <= 32 ? narrow_.SortShortRows(problem, codec)
                                                      : wide_.SortShortRows(problem, codec);
  }

  // Contiguous rows, one after the other.
  void SortLongRows(const SortProblem& problem, Workers workers) {
    for (int64_t row = 0; row < problem.shape.outer; ++row) SortRow(problem.Slabs(row, 1), workers);
  }

  // Columns [first, first + count) of a single slab, by way of a copy.
  void SortTile(const SortProblem& slab, int64_t first, int64_t count, bool short_rows,
                Workers workers) {
    const int64_t length = slab.shape.length, inner = slab.shape.inner, keep = slab.keep;
    SortProblem tile = slab;
    const Output input = tile_input_.Reserve(count * length, slab.dtype.bytes);
    tile.input = input;
    if (slab.values) tile.values = tile_values_.Reserve(count * keep, slab.values.bytes);
    if (slab.indices) tile.indices = tile_indices_.Reserve(count * keep, slab.indices.bytes);
    if (short_rows) {
      tile.shape = {1, length, count};
      CopyMatrix(slab.input + first, inner, length, count, input, count);
      SortShortRows(tile);
    } else {
      tile.shape = {count, length, 1};
      TransposeMatrix(slab.input + first, inner, length, count, input, length);
      SortLongRows(tile, workers);
    }
    for (const auto& [from, to] :
         {std::pair(tile.values, slab.values), {tile.indices, slab.indices}}) {
      if (!to) continue;
      short_rows ? CopyMatrix(from, count, keep, count, to + first, inner)
                 : TransposeMatrix(from, keep, count, keep, to + first, inner);
    }
  }

 private:
  static bool SortIfAllPresorted(const SortProblem& problem) {
    constexpr int64_t kShortestRow = 512;  // whose network takes several times as long as a look
    if (problem.shape.length < kShortestRow || problem.shape.inner > 1) return false;
    for (int64_t row = 0; row < problem.shape.outer; ++row) {
      if (!SortIfPresorted(problem.Slabs(row, 1), Workers())) return false;
    }
    return true;
  }

  void SortRow(const SortProblem& problem, Workers workers) {
    if (SortIfPresorted(problem, workers)) return;
    const int64_t length = problem.shape.length;
    const uint64_t least_span = LeastSpan(problem.dtype, problem.order, problem.input, length);
    if (!CountingSorter::Suits(length, least_span) && SortIfRepetitive(problem, workers)) return;
    const KeyCodec codec(problem.dtype, problem.order, Survey::Of(problem.input, length, workers));
    // Up to this length, a 32-bit word has enough room beside the tag to make ties rare.
    constexpr int64_t kLongestTruncated = 2048;
    if (CountingSorter::Suits(length, codec.significant_span())) {
      CountRow(problem, codec, workers.For(2 * length));
    } else if (codec.significant_bits() + TagBits(problem) <= 32 ||
               (problem.indices && length <= kLongestTruncated)) {
      narrow_.SortRow(problem, codec, workers);
    } else {
      wide_.SortRow(problem, codec, workers);
    }
  }

  void CountRow(const SortProblem& problem, const KeyCodec& codec, Workers workers) {
    const Packing packing = codec.Fit<int32_t>(0);
    const auto source = [&](int64_t begin, int64_t count, int32_t* words) {
      codec.Encode(problem.input + begin, count, packing, 0, 0, words);
    };
    const auto sink = [&](int64_t begin, int64_t count, int32_t* words) {
      codec.Decode(words, count, packing, problem.values + begin);
    };
    counting_.Count(source, problem.shape.length, codec.Range<int32_t>(packing), workers);
    if (problem.indices) counting_.WriteIndices(source, problem.indices, problem.keep, workers);
    if (problem.values) {
      counting_.WriteWords(sink, problem.keep, workers);
      RestoreTiedBits(problem, codec, workers);
    }
  }

  WordSorter<int32_t> narrow_;
  WordSorter<int64_t> wide_;
  CountingSorter counting_;
  RawScratch tile_input_, tile_values_, tile_indices_;
};

}  // namespace

void Sort(const SortProblem& problem, const Workers& available) {
  if (problem.output_shape().size() == 0 || SortIfTiny(problem)) return;
  const auto [outer, length, inner] = problem.shape;
  const Workers workers = available.For(problem.shape.size() * kCyclesPerElement);
  std::vector<Sorter> sorters(workers.count());
  const bool short_rows = SuitsLanes(problem, workers);

  // A few long rows each get all the workers, unless they divide evenly among them. Along a leading
  // axis that also bounds the scratch memory, as every row in work needs copies.
  const int64_t rows = problem.shape.rows();
  const bool share = length > kCellSortLimit && rows < 4 * workers.count() &&
                     (inner > 1 || rows % workers.count() != 0);
  // Calls body(sorter, piece, workers of its own).
  const auto for_each_piece = [&](int64_t pieces, auto body) {
    const Workers across = share ? Workers() : workers, within = share ? workers : Workers();
    const Chunks chunks{pieces, 4 * across.Tasks(pieces)};
    ParallelFor(across, std::min(chunks.count, pieces), [&](int64_t chunk, int worker) {
      for (int64_t piece = chunks.Begin(chunk); piece < chunks.Begin(chunk + 1); ++piece) {
        body(sorters[worker], piece, within);
      }
    });
  };

  // Tiles are whole cache lines wide where they can be.
  const int64_t line = kCacheLineBytes / problem.dtype.bytes;
  const int64_t block_rows = RoundUp(std::max<int64_t>(kLaneBlock / length, 1), kLanes<int32_t>);
  const int64_t tile_columns =
      short_rows ? RoundUp(2 * block_rows, 2 * line)
                 : std::min(line, CeilDiv(inner, share ? 2 : CeilDiv(workers.count(), outer)));
  if (short_rows && inner <= tile_columns) {
    const int64_t slabs = CeilDiv(block_rows, inner);
    for_each_piece(CeilDiv(outer, slabs), [&](Sorter& sorter, int64_t piece, Workers) {
      const int64_t first = piece * slabs;
      sorter.SortShortRows(problem.Slabs(first, std::min(slabs, problem.shape.outer - first)));
    });
  } else if (inner == 1) {
    for_each_piece(outer, [&](Sorter& sorter, int64_t row, Workers within) {
      sorter.SortLongRows(problem.Slabs(row, 1), within);
    });
  } else {
    const int64_t tiles = CeilDiv(inner, tile_columns);
    for_each_piece(outer * tiles, [&](Sorter& sorter, int64_t piece, Workers within) {
      const int64_t first = piece % tiles * tile_columns;
      sorter.SortTile(problem.Slabs(piece / tiles, 1), first,
                      std::min(tile_columns, problem.shape.inner - first), short_rows, within);
    });
  }
}

}  // namespace numr
