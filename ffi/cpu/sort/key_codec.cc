#include "cpu/sort/key_codec.h"

#include <mutex>
#include <optional>

namespace numr {
namespace {

template <typename Bits>
Survey SurveyAs(const Bits* elements, int64_t count) {
  // Unsigned extremes are signed ones with the top bit flipped; AVX2 has only those for 64 bits.
  using Int = Signed<Bits>;
  using V = Vec<Int>;
  constexpr Int kMin = std::numeric_limits<Int>::min(), kMax = std::numeric_limits<Int>::max();
  V low = Splat(kMax), high = Splat(kMin), flipped_low = low, flipped_high = high, least = low,
    any{};
  VisitAtLeastOnce(reinterpret_cast<const Int*>(elements), count, [&](V v) NUMR_INLINE_LAMBDA {
    low = Min(low, v);
    high = Max(high, v);
    flipped_low = Min(flipped_low, v ^ kMin);
    flipped_high = Max(flipped_high, v ^ kMin);
    least = Min(least, V(Vec<Bits>(v) - 1) & kMax);  // zeros wrap round to the top
    any |= v;
  });
  return {ReduceMin(low),
          ReduceMax(high),
          Bits(ReduceMin(flipped_low) ^ kMin),
          Bits(ReduceMax(flipped_high) ^ kMin),
          Bits(ReduceMin(least)),
          Bits(Reduce(any, [](V a, V b) { return a | b; }))};
}

Survey Merge(const Survey& a, const Survey& b) {
  return {std::min(a.signed_min, b.signed_min),
          std::max(a.signed_max, b.signed_max),
          std::min(a.unsigned_min, b.unsigned_min),
          std::max(a.unsigned_max, b.unsigned_max),
          std::min(a.below_least_magnitude, b.below_least_magnitude),
          a.any_bits | b.any_bits};
}

}  // namespace

Survey Survey::Of(Input elements, int64_t count, Workers workers) {
  workers = workers.For(count * elements.bytes / 8);
  if (workers.count() == 1) {
    return VisitWidth(elements.bytes,
                      [&]<typename Bits>() { return SurveyAs(elements.as<Bits>(), count); });
  }
  std::mutex mutex;
  std::optional<Survey> total;
  ParallelRanges(workers, count, kWordBlock, [&](int64_t begin, int64_t end) {
    const Survey part = Of(elements + begin, end - begin);
    const std::lock_guard lock(mutex);
    total = total ? Merge(*total, part) : part;
  });
  return *total;
}

uint64_t LeastSpan(DType dtype, Order order, Input row, int64_t length) {
  constexpr int64_t kGlance = 64;
  return KeyCodec(dtype, order, Survey::Of(row, std::min(length, kGlance))).significant_span();
}

KeyCodec::KeyCodec(DType dtype, Order order, const Survey& survey)
    : dtype_(dtype), descending_(order.descending) {
  const uint64_t sign = dtype.sign_bit(), largest = dtype.largest_number;
  const uint64_t signed_min = survey.signed_min & dtype.all_bits();
  const uint64_t signed_max = survey.signed_max & dtype.all_bits();
  const auto is_nan = [&](uint64_t bits) { return (bits & (sign - 1)) > largest; };
  const bool merges = dtype.is_float() && !order.total;
  const bool has_zero = survey.unsigned_min == 0 || signed_min == sign;
  loses_zero_signs_ = merges && signed_min == sign;
  loses_nan_bits_ = merges && (is_nan(signed_max) || is_nan(survey.unsigned_max));
  has_exceptions_ = (merges && has_zero) || loses_nan_bits_;

  // The keys of NaNs, and of negative floats in the total order, have no trailing zeros.
  const bool aligned = !loses_nan_bits_ && (merges || !dtype.is_float());
  const uint64_t any_magnitude = survey.any_bits & (sign - 1);
  zero_bits_ = aligned && any_magnitude ? std::countr_zero(any_magnitude) : 0;
  if (dtype.is_float() && any_magnitude && (merges || !has_zero)) {
    floor_ = std::min(survey.below_least_magnitude + 1 - (uint64_t{1} << zero_bits_), largest);
  }

  // A signed rank that grows with the value. Keys count from its least or greatest.
  const auto rank_on_line = [&](uint64_t bits) -> int64_t {
    if (!dtype.is_float()) return (dtype.kind == DType::kSigned ? bits ^ sign : bits) - sign;
    const uint64_t magnitude = (bits & (sign - 1)) - floor_;
    return bits & sign ? -magnitude - order.total : magnitude;
  };
  const int64_t nan_rank = largest + 1 - floor_;
  const auto rank = [&](uint64_t bits) -> int64_t {
    if (merges && (bits & (sign - 1)) == 0) return 0;
    return merges && is_nan(bits) ? nan_rank : rank_on_line(bits);
  };
  // A negative NaN hides the most negative number from the survey.
  const uint64_t most_negative =
      merges ? std::min(survey.unsigned_max, sign | largest) : signed_min;
  const auto [low, high] = std::minmax({rank(signed_min), rank(signed_max), rank(most_negative),
                                        rank(survey.unsigned_min), rank(survey.unsigned_max)});
  const auto key_at = [&, low = low, high = high](uint64_t rank) {
    return descending_ ? high - rank : rank - low;
  };
  const auto line_through = [&](uint64_t bits, bool falls) {
    const uint64_t flip = falls != descending_ ? dtype.all_bits() : 0;
    return Line{flip, key_at(rank_on_line(bits)) - (bits ^ flip)};
  };
  span_ = uint64_t(high) - low;
  positive_ = line_through(0, false);
  negative_ = line_through(sign, dtype.is_float());
  zero_key_ = key_at(0);
  nan_key_ = key_at(nan_rank);
  sign_boundary_ = descending_ ? (high < 0 ? 0 : key_at(-1)) : (low < 0 ? key_at(0) : 0);
}

template <typename Bits, typename Word, bool kExceptions, bool kPacked>
void KeyCodec::EncodeAs(const Bits* elements, int64_t count, Packing packing, Word first_tag,
                        Word tag_step, Word* words) const {
  using Int = Signed<Bits>;
  using Wide = std::conditional_t<sizeof(Bits) == 8, uint64_t, uint32_t>;
  const Bits positive_flip = positive_.flip, positive_offset = positive_.offset;
  const Bits negative_flip = negative_.flip, negative_offset = negative_.offset;
  const Bits zero_key = zero_key_, nan_key = nan_key_;
  const Int largest_number = dtype_.largest_number;
  const int dropped_bits = packing.dropped_bits, tag_bits = packing.tag_bits;
  const Unsigned<Word> bias = first_tag ^ kLeastWord<Word>, step = tag_step;
  Unsigned<Word> tag = bias;
#pragma omp simd linear(tag : step)
  for (int64_t i = 0; i < count; ++i) {
    const Bits bits = elements[i];
    const Bits if_positive = (bits ^ positive_flip) + positive_offset;
    const Bits if_negative = (bits ^ negative_flip) + negative_offset;
    Bits key = Int(bits) < 0 ? if_negative : if_positive;
    if constexpr (kExceptions) {
      const Int magnitude = bits & std::numeric_limits<Int>::max();
      key = magnitude == 0 ? zero_key : key;
      key = magnitude > largest_number ? nan_key : key;
    }
    words[i] = kPacked ? tag + (Unsigned<Word>(Wide{key} >> dropped_bits) << tag_bits) : bias + key;
    tag += step;
  }
}

template <typename Word>
void KeyCodec::Encode(Input elements, int64_t count, Packing packing, Word first_tag, Word tag_step,
                      Word* words) const {
  VisitWidth(dtype_.bytes, [&]<typename Bits>() {
    const bool packed = packing.dropped_bits || packing.tag_bits;
    const auto encode = has_exceptions_ ? &KeyCodec::EncodeAs<Bits, Word, true, true>
                        : packed        ? &KeyCodec::EncodeAs<Bits, Word, false, true>
                                        : &KeyCodec::EncodeAs<Bits, Word, false, false>;
    (this->*encode)(elements.as<Bits>(), count, packing, first_tag, tag_step, words);
  });
}

template <typename Bits, typename Word>
void KeyCodec::DecodeAs(const Word* words, int64_t count, Packing packing, Bits* elements) const {
  using Wide = std::conditional_t<sizeof(Bits) == 8, uint64_t, uint32_t>;
  const Line lower = descending_ ? positive_ : negative_,
             upper = descending_ ? negative_ : positive_;
  const Bits lower_flip = lower.flip, lower_offset = lower.offset;
  const Bits upper_flip = upper.flip, upper_offset = upper.offset;
  const Bits boundary = sign_boundary_, floor = floor_;
  const int dropped_bits = packing.dropped_bits, tag_bits = packing.tag_bits;
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) {
    const Bits key = Wide(Unsigned<Word>(words[i] ^ kLeastWord<Word>) >> tag_bits) << dropped_bits;
    const Bits if_lower = (key - lower_offset) ^ lower_flip;
    const Bits if_upper = (key - upper_offset) ^ upper_flip;
    const Bits bits = key < boundary ? if_lower : if_upper;
    elements[i] = bits == floor ? 0 : bits;  // where the positive line meets the key of zero
  }
}

template <typename Word>
void KeyCodec::Decode(const Word* words, int64_t count, Packing packing, Output elements) const {
  VisitWidth(dtype_.bytes,
             [&]<typename Bits>() { DecodeAs(words, count, packing, elements.as<Bits>()); });
}

template void KeyCodec::Encode(Input, int64_t, Packing, int32_t, int32_t, int32_t*) const;
template void KeyCodec::Encode(Input, int64_t, Packing, int64_t, int64_t, int64_t*) const;
template void KeyCodec::Decode(const int32_t*, int64_t, Packing, Output) const;
template void KeyCodec::Decode(const int64_t*, int64_t, Packing, Output) const;

}  // namespace numr
