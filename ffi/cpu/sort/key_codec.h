// Converts between elements and words (see words.h).
#pragma once

#include "common/dtype.h"
#include "common/key_order.h"
#include "cpu/parallel.h"
#include "cpu/sort/words.h"

namespace numr {

// What one pass over some elements reveals about their bit patterns, whatever their dtype.
struct Survey {
  int64_t signed_min, signed_max;
  uint64_t unsigned_min, unsigned_max;
  uint64_t below_least_magnitude;  // one less than the least nonzero magnitude
  uint64_t any_bits;               // the OR of all patterns

  static Survey Of(Input elements, int64_t count, Workers workers = {});
};

// A lower bound on the significant span of a row's keys, from a glance at its start.
uint64_t LeastSpan(DType dtype, Order order, Input row, int64_t length);

// A word is the least word plus ((key >> dropped_bits) << tag_bits | position).
struct Packing {
  int dropped_bits;
  int tag_bits;
};

// Maps the surveyed elements to keys in [0, span], in order, as densely as a few instructions can.
// Besides the unused ends of the range, it removes the unused exponents on both sides of zero:
// these would otherwise take up nearly all cells of a distribution.
class KeyCodec {
 public:
  KeyCodec(DType dtype, Order order, const Survey& survey);

  // Trailing bits that are zero in every key, as in floats that hold small integers.
  int zero_bits() const { return zero_bits_; }
  int significant_bits() const { return std::bit_width(span_ >> zero_bits_); }
  uint64_t significant_span() const { return span_ >> zero_bits_; }

  // Keeps as many leading bits of the key as fit beside the tag.
  template <typename Word>
  Packing Fit(int tag_bits) const {
    return {zero_bits_ + std::max(significant_bits() + tag_bits - kBitsOf<Word>, 0), tag_bits};
  }
  bool IsExact(Packing packing) const { return packing.dropped_bits == zero_bits_; }

  template <typename Word>
  WordRange<Word> Range(Packing packing) const {
    const uint64_t top = (((span_ >> packing.dropped_bits) + 1) << packing.tag_bits) - 1;
    return {kLeastWord<Word>, Word(top ^ kLeastWord<Word>)};
  }

  // Element i gets the tag first_tag + i * tag_step.
  template <typename Word>
  void Encode(Input elements, int64_t count, Packing packing, Word first_tag, Word tag_step,
              Word* words) const;

  // Needs an exact packing. Zeros come back as +0, and NaNs as some NaN: see RestoreTiedBits.
  template <typename Word>
  void Decode(const Word* words, int64_t count, Packing packing, Output elements) const;

  uint64_t Key(uint64_t bits) const {
    const uint64_t magnitude = bits & (dtype_.sign_bit() - 1);
    if (has_exceptions_ && magnitude == 0) return zero_key_;
    if (has_exceptions_ && magnitude > dtype_.largest_number) return nan_key_;
    const Line& line = bits & dtype_.sign_bit() ? negative_ : positive_;
    return ((bits ^ line.flip) + line.offset) & dtype_.all_bits();
  }

  bool loses_zero_signs() const { return loses_zero_signs_; }
  bool loses_nan_bits() const { return loses_nan_bits_; }

 private:
  // For elements of one sign, key = (bits ^ flip) + offset.
  struct Line {
    uint64_t flip;
    uint64_t offset;
  };

  template <typename Bits, typename Word, bool kExceptions, bool kPacked>
  void EncodeAs(const Bits* elements, int64_t count, Packing packing, Word first_tag, Word tag_step,
                Word* words) const;
  template <typename Bits, typename Word>
  void DecodeAs(const Word* words, int64_t count, Packing packing, Bits* elements) const;

  DType dtype_;
  bool descending_;
  Line positive_, negative_;
  uint64_t sign_boundary_;  // the keys of one sign are below it, those of the other are not
  uint64_t floor_ = 0;      // subtracted from every nonzero magnitude
  uint64_t zero_key_, nan_key_;
  uint64_t span_;
  int zero_bits_;
  bool has_exceptions_;  // zeros or NaNs, which lie off the lines
  bool loses_zero_signs_, loses_nan_bits_;
};

}  // namespace numr
