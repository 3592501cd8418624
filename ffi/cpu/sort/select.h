#pragma once

#include <cstdint>

#include "cpu/memory.h"

namespace numr {

// Finds the k greatest of some int32 or int64 keys without sorting them.
template <typename Key>
class Selector {
 public:
  // Whole vectors are read and written: arrays need this many entries more than they hold.
  static constexpr int64_t kSlack = 32;

  // Writes their positions in ascending order and returns the least of them. The lowest position
  // wins a tie. Needs 0 < k <= count.
  Key Select(const Key* keys, int64_t count, int64_t k, int32_t* positions);

 private:
  struct Threshold {
    Key key;       // the kth greatest
    int64_t ties;  // how many of the k greatest equal it
  };
  Threshold FindThreshold(const Key* keys, int64_t count, int64_t k);

  Scratch<Key> survivors_;
};

}  // namespace numr
