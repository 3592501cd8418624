// A 3x3 convolution in Winograd's domain (winograd_transforms.h) is 36 independent matrix products.
#pragma once

#include <atomic>

#include "cpu/conv/window.h"
#include "cpu/conv/winograd_transforms.h"

namespace numr {

// The same convolution with a tile as its unit of output.
inline ConvGeometry InTiles(ConvGeometry g) {
  for (SpatialAxis* axis : {&g.rows, &g.columns}) {
    *axis = {axis->input,  CeilDiv(axis->output, kWinogradTile), kWinogradSpan, kWinogradTile, 1, 1,
             axis->padding};
  }
  return g;
}

// 36 matrices, one per point, with rows of whole vectors.
template <typename T>
class Domain {
 public:
  Domain(int64_t rows, int64_t columns) : Domain(rows, columns, nullptr) {
    data_ = storage_.Reserve(size());
  }
  Domain(int64_t rows, int64_t columns, T* data)
      : row_(ScratchStrides<T>({1, 1, RoundUp(columns, kLanes<T>), 1, 1}, false)[kColumn]),
        point_(ScratchStrides<T>({1, 1, 1, 1, rows * row_}, true)[kChannel]),
        data_(data) {}

  int64_t size() const { return kWinogradPoints * point_; }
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
  int64_t row_, point_;
  T* data_;
  Scratch<T> storage_;
};

// Transforms the tiles of a Window's boxes.
template <typename T, typename Transform>
class TileReader {
 public:
  TileReader(const ConvGeometry& tiled, const View& view, const Extents& largest)
      : window_(tiled, view, largest, false, Aliasing::kNever) {}

  // Writes a row per tile and a column per channel, from the given corner on.
  void Read(const Box& box, const Domain<T>& to, int64_t first_row = 0, int64_t first_column = 0) {
    const T* const elements = window_.Load(box);
    const int64_t row_step = window_.Tap(1, 0), column_step = window_.Tap(0, 1);
    ListPixels(box.size, window_.steps(), 1, tiles_);
    for (size_t tile = 0; tile < tiles_.size(); ++tile) {
      for (int64_t channel = 0; channel < box.size[kChannel]; channel += kLanes<T>) {
        const T* const at = elements + tiles_[tile] + channel;
        TransformTile<Transform>(
            [=](int i, int j) { return Load(at + i * row_step + j * column_step); },
            to.Storer(first_row + tile, first_column + channel));
      }
    }
  }

 private:
  Window<T> window_;
  Offsets tiles_;
};

template <typename V>
void NoteNonFinite(V values, std::atomic<bool>& finite) {
  if (!AllFinite(reinterpret_cast<const LaneOf<V>*>(&values), kLanesOf<V>)) finite = false;
}

}  // namespace numr
