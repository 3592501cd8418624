#pragma once

#include <vector>

#include "cpu/conv/conv.h"
#include "cpu/conv/plan.h"
#include "cpu/memory.h"
#include "cpu/products.h"

namespace numr {

// Strides for a box in scratch memory, planar or with channels last. They are padded so that
// neighbouring planes, rows or pixels do not compete for the same cache sets.
template <typename T>
Extents ScratchStrides(const Extents& size, bool planar);

// When a Window reads the input in place, given that its dtype and layout are right.
enum class Aliasing {
  kNever,
  kUnpadded,
  kEvenIfPadded,  // the kernel itself must skip the padding
};

// Presents the input that a box of outputs reads, in the arithmetic's type and the wanted layout.
// A copy includes the padding, but only the elements that the box's own taps read.
//
// In a planar window, neighbouring outputs read neighbouring elements whatever the stride. A whole
// vector may be read at any element; lanes past the box's end hold junk.
template <typename T>
class Window {
 public:
  // `largest` bounds the boxes. Their channel axis counts input channels.
  Window(const ConvGeometry& geometry, const View& input, const Extents& largest, bool planar,
         Aliasing aliasing);

  // The bytes that a copy takes, to within padding.
  static int64_t Bytes(const ConvGeometry& geometry, const Extents& size);

  static bool Aliases(const ConvGeometry& geometry, const View& input, bool planar,
                      Aliasing aliasing);

  bool aliases() const { return aliases_; }
  // The distance between neighbouring outputs' elements along an axis, or between channels.
  int64_t step(int axis) const { return steps_[axis]; }
  const Extents& steps() const { return steps_; }
  // From an output's place to the element that weight (row, column) multiplies.
  int64_t Tap(int64_t row, int64_t column) const {
    return axes_[0].taps[row] + axes_[1].taps[column];
  }

  // Returns the place of the box's first output. It lasts until the next call.
  const T* Load(const Box& box);

  // Makes the junk in a copy zero.
  void Clear();

 private:
  // A run of input elements, `Axis::spacing` apart, that one or more taps pass over.
  struct Segment {
    int64_t first;  // in the input, from the first output's first tap
    int64_t extra;  // its length beyond what a single tap passes over
    int64_t place;  // in the copy
  };
  struct Axis {
    int64_t spacing, length = 0;
    std::vector<Segment> segments;
    Offsets taps;
  };

  static Axis LayOut(const SpatialAxis& axis, int64_t outputs, bool unit_step);

  ConvGeometry geometry_;
  View input_;
  bool aliases_;
  Axis axes_[2];
  Extents steps_;
  View copy_{};
  int64_t copy_size_ = 0;
  Scratch<T> storage_;
  std::vector<int64_t> padded_;  // describes the zeros that the copy now holds
};

// The offsets of a box's pixels, in row-major order, or of vectors of `lanes` that cover its rows.
// A row's last vector steps back to fit if it can.
void ListPixels(const Extents& size, const Extents& steps, int lanes, Offsets& offsets);

}  // namespace numr
