// In Winograd's domain (winograd_transforms.h), a convolution is a matrix product for each point.
#pragma once

#include <atomic>

#include "cpu/conv/window.h"
#include "cpu/conv/winograd_tiles.h"

namespace numr {

// A matrix for each point, with rows of whole vectors.
template <typename T>
class Domain {
 public:
  Domain(int points, int64_t rows, int64_t columns) : Domain(points, rows, columns, nullptr) {
    data_ = storage_.Reserve(size());
  }
  Domain(int points, int64_t rows, int64_t columns, T* data)
      : points_(points),
        row_(ScratchStrides<T>({1, 1, RoundUp(columns, kLanes<T>), 1, 1}, false)[kColumn]),
        point_(ScratchStrides<T>({1, 1, 1, 1, rows * row_}, true)[kChannel]),
        data_(data) {}

  int64_t size() const { return points_ * point_; }
  int points() const { return points_; }
  int64_t row() const { return row_; }
  T* Point(int point) const { return data_ + point * point_; }

  auto Loader(int64_t row, int64_t column) const {
    return [at = data_ + row * row_ + column, point = point_](int i, int j) {
      return Load(at + (i * kWinogradSpan + j) * point);
    };
  }
  auto Storer(int64_t row, int64_t column) const {
    return [at = data_ + row * row_ + column, point = point_](int i, int j, Vec<T> v) {
      Store(at + (i * kWinogradSpan + j) * point, v);
    };
  }

 private:
  int points_;
  int64_t row_, point_;
  T* data_;
  Scratch<T> storage_;
};

// Transforms the tiles of an array's boxes. `reading` says what a patch covers there.
template <typename T, template <int> typename Transform>
class TileReader {
 public:
  TileReader(const ConvGeometry& g, const ConvGeometry& reading, const View& view,
             const Extents& largest)
      : g_(g), window_(reading, view, largest, false, Aliasing::kNever) {}

  // Writes a row per tile and a column per channel, from the given corner on.
  void Read(const Box& box, const Domain<T>& to, int64_t first_row = 0, int64_t first_column = 0) {
    // Patches touch or overlap, so the window is one dense array.
    Extents steps = window_.steps();
    steps[kRow] /= PatchOf(g_.rows), steps[kColumn] /= PatchOf(g_.columns);
    const View elements = View::Of(const_cast<T*>(window_.Load(box)), steps);
    const int64_t row_step = steps[kRow] * SpacingOf(g_.rows),
                  column_step = steps[kColumn] * SpacingOf(g_.columns);
    VisitWindow(g_, [&]<int kRows, int kColumns>() {
      ForEachTile(g_, box.size, [&](int64_t tile, const Extents& place) NUMR_INLINE_LAMBDA {
        const T* const corner = elements.as<T>() + elements.Offset(place);
        for (int64_t channel = 0; channel < box.size[kChannel]; channel += kLanes<T>) {
          TransformTile<Transform, kRows, kColumns>(
              [=](int i, int j) { return Load(corner + channel + i * row_step + j * column_step); },
              to.Storer(first_row + tile, first_column + channel));
        }
      });
    });
  }

 private:
  const ConvGeometry& g_;
  Window<T> window_;
};

template <typename V>
void NoteNonFinite(V values, std::atomic<bool>& finite) {
  if (!AllFinite(reinterpret_cast<const LaneOf<V>*>(&values), kLanesOf<V>)) finite = false;
}

}  // namespace numr
