// Words: integers that sort as their elements must, ties included, and from which the elements can
// be had back. An unstable network can then give a stable result.
#pragma once

#include <limits>

#include "cuda/sort/sort.cuh"

namespace numr {

// A 64-bit key with its position. Three words of 32 bits need no padding in shared memory.
struct LongWord {
  uint32_t position, low;
  int32_t high;

  NUMR_DEVICE int64_t key() const { return int64_t{high} << 32 | low; }
  NUMR_DEVICE bool operator<(const LongWord& other) const {
    return (__int128{key()} << 32 | position) < (__int128{other.key()} << 32 | other.position);
  }
};

// What a word says of its element. The bits are unknown for zeros and NaNs, whose keys tie.
template <typename Key>
struct Decoded {
  int position;
  bool has_bits;
  Key bits;
};

// The key, followed by the position.
template <typename KeyType, bool kMerges>
class IndexedWords {
 public:
  using Key = KeyType;
  using Word = std::conditional_t<sizeof(Key) == 8, LongWord,
                                  std::conditional_t<sizeof(Key) == 4, int64_t, int32_t>>;
  static constexpr bool kIndexed = true;

  explicit IndexedWords(const SortProblem& problem) : order_(problem.dtype, problem.order) {}

  NUMR_DEVICE static Word Last() { return Join(std::numeric_limits<Key>::max(), 0xffff); }
  NUMR_DEVICE Word Encode(Key bits, int position) const {
    return Join(kMerges ? order_.Merged(bits) : order_.Distinct(bits), position);
  }

  NUMR_DEVICE Decoded<Key> Decode(Word word) const {
    if constexpr (sizeof(Key) == 8) {
      return Decode(word.key(), word.position);
    } else {
      return Decode(word >> kBitsOf<Word> / 2, word & 0xffff);
    }
  }

 private:
  NUMR_DEVICE static Word Join(Key key, uint32_t position) {
    if constexpr (sizeof(Key) == 8) {
      return {position, uint32_t(key), int32_t(key >> 32)};
    } else {
      return Word{key} << kBitsOf<Word> / 2 | position;
    }
  }

  NUMR_DEVICE Decoded<Key> Decode(Key key, int position) const {
    if (!kMerges) return {position, true, order_.BitsOf(key)};
    return {position, key != order_.zero() && key != order_.nan(), order_.BitsOfNumber(key)};
  }

  KeyOrder<Key> order_;
};

// For values alone, in a word no wider than they are. Only zeros and NaNs need their positions, and
// merging all NaNs into one key frees millions of others: enough to give each position two.
template <typename KeyType, bool kMerges>
class ValueWords {
 public:
  using Key = KeyType;
  using Word = Key;
  static constexpr bool kIndexed = false;

  explicit ValueWords(const SortProblem& problem)
      : order_(problem.dtype, problem.order),
        first_nan_(order_.nan() + (problem.order.descending ? -kRoom : kRoom)) {}

  NUMR_DEVICE static Word Last() { return std::numeric_limits<Key>::max(); }

  NUMR_DEVICE Word Encode(Key bits, int position) const {
    if (!kMerges) return order_.Distinct(bits);
    const Key key = order_.Merged(bits), zero = order_.zero();
    const Key number = key + (key > zero ? kRoom : key == zero ? position : 0);
    return key == order_.nan() ? first_nan_ + position : number;
  }

  NUMR_DEVICE Decoded<Key> Decode(Word word) const {
    if (!kMerges) return {0, true, order_.BitsOf(word)};
    const Unsigned<Key> bits = word, position = std::min(bits - order_.zero(), bits - first_nan_);
    return {int(position), position >= kRoom,
            order_.BitsOfNumber(word > order_.zero() ? word - kRoom : word)};
  }

 private:
  static constexpr int kRoom = kLongestNetworkRow;

  KeyOrder<Key> order_;
  Key first_nan_;
};

}  // namespace numr
