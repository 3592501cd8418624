// What every algorithm for the weight gradient shares. The weights are cut into blocks, and a task
// sums one block over the boxes of the output. If blocks are too few for the workers, the boxes are
// divided too, and the parts are added in a fixed order.
#pragma once

#include <algorithm>
#include <optional>

#include "cpu/conv/conv.h"
#include "cpu/conv/plan.h"
#include "cpu/memory.h"

namespace numr {

// A Kernel is made from (problem, largest block, largest box, arguments...) and has
//
//   int64_t size()                      how many sums it keeps for a block
//   void Add(block, box, T* sums)       adds the box's share to them
//   View Finish(block, T* sums)         turns them into the block's gradient
template <typename T, typename Kernel, typename... Arguments>
void SumWeightGradient(const ConvProblem& problem, const Boxes& blocks, const Boxes& boxes,
                       Workers workers, const Arguments&... arguments) {
  // Summing in two levels keeps the rounding error of a large batch near that of a small one.
  constexpr int64_t kBoxesPerSubtotal = 32;
  const int64_t threads = workers.count();
  const int64_t even_parts =
      blocks.count() >= 4 * threads ? 1 : threads / std::gcd(threads, blocks.count());
  const Chunks parts{boxes.count(), std::min(even_parts, boxes.count())};
  const Extents whole = problem.geometry.weights();
  const int64_t weights = Volume(whole), taps = problem.geometry.taps();
  Scratch<T> partial_storage;
  T* const partials = parts.count > 1 ? partial_storage.Reserve(parts.count * weights) : nullptr;
  const int64_t tap = weights / taps;
  const Extents partial_strides = {1, whole[kFilter], whole[kGroup] * whole[kFilter],
                                   whole[kColumn] * tap, tap};

  struct Worker {
    std::optional<Kernel> kernel;
    Scratch<T> sums, totals;
  };
  std::vector<Worker> states(threads);
  ParallelFor(workers, parts.count * blocks.count(), [&](int64_t task, int worker) {
    Worker& state = states[worker];
    if (!state.kernel)
      state.kernel.emplace(problem, blocks.largest(), boxes.largest(), arguments...);
    const int64_t part = task / blocks.count(), size = state.kernel->size();
    const Box block = blocks[task % blocks.count()];
    T* const totals = state.totals.Reserve(size);
    for (int64_t first = parts.Begin(part), end = parts.Begin(part + 1); first < end;
         first += kBoxesPerSubtotal) {
      T* const sums = first == parts.Begin(part) ? totals : state.sums.Reserve(size);
      std::fill_n(sums, size, T{});
      for (int64_t i = first; i < std::min(first + kBoxesPerSubtotal, end); ++i)
        state.kernel->Add(block, boxes[i], sums);
      if (sums != totals) std::transform(sums, sums + size, totals, totals, std::plus<>());
    }
    const View target = partials ? View::Of(partials + part * weights, partial_strides) : problem.w;
    Copy(state.kernel->Finish(block, totals), target.At(block.begin), block.size);
  });
  if (!partials) return;
  for (int64_t part = 1; part < parts.count; ++part) {
    std::transform(partials, partials + weights, partials + part * weights, partials,
                   std::plus<>());
  }
  Copy(View::Of(partials, partial_strides), problem.w, whole);
}

// Finishes a depthwise block whose sums, [group][tap], are each spread over a vector's lanes.
template <typename T>
View FinishLaneSums(const Box& block, T* sums) {
  const int64_t row = block.size[kColumn] * kLanes<T>, group = block.size[kRow] * row;
  AddUpLanes(sums, block.size[kGroup] * group);
  return View::Of(sums, {0, group, 0, row, kLanes<T>});
}

// A depthwise forward pass's cut, as blocks of groups with one filter each, and boxes of pixels.
inline std::pair<Boxes, Boxes> BlocksOfGroups(const ConvGeometry& g, const Boxes& cut) {
  Boxes blocks = cut.Along({kGroup}, g.weights());
  while (blocks.Split(kFilter)) continue;
  return {blocks,
          cut.Along({kImage, kRow, kColumn}, {g.images, 1, 1, g.rows.output, g.columns.output})};
}

// Strides for a block of sums whose innermost axis is `inner`, with `row` elements. The others
// follow the order of the weights', so that the final copy is one of long runs, or one
// transposition.
inline Extents SumStrides(const View& w, const Extents& block, int inner, int64_t row) {
  const int outer = kFilter + kChannel - inner;
  const int64_t taps = block[kRow] * block[kColumn];
  const bool taps_inner = w.strides[kColumn] < w.strides[outer];
  Extents strides;
  strides[inner] = 1;
  strides[outer] = taps_inner ? taps * row : row;
  strides[kColumn] = taps_inner ? row : block[outer] * row;
  strides[kRow] = block[kColumn] * strides[kColumn];
  strides[kGroup] = taps * block[outer] * row;
  return strides;
}

// The boxes of the input and of the output that a block of weights pairs at a box of pixels.
inline Box ChannelsOf(const Box& block, int channel_axis, Box box) {
  box.begin[kGroup] = block.begin[kGroup], box.size[kGroup] = block.size[kGroup];
  box.begin[kChannel] = block.begin[channel_axis], box.size[kChannel] = block.size[channel_axis];
  return box;
}

// Describes reading the output's gradient as a convolution, so that a Window can present it.
// Its unit of output is a patch of that size.
inline ConvGeometry ReadingOutput(const ConvGeometry& g, int64_t height = 1, int64_t width = 1) {
  const auto axis = [](const SpatialAxis& a, int64_t patch) {
    return SpatialAxis{a.output, CeilDiv(a.output, patch), patch, patch};
  };
  return {g.images,
          g.groups,
          g.out_channels,
          g.out_channels,
          axis(g.rows, height),
          axis(g.columns, width)};
}

}  // namespace numr
