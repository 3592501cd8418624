"""Cuts a call into pieces that fit the adapter's buffers, and whose transfers can overlap.

The batch is seen as items, each with weights of its own, times the images that share those weights.
A piece is several whole items, or some of the images of one.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from numr_jax.webgpu._problem import Problem, ceil_div
from numr_jax.webgpu._shaders import Dispatch, Launch, plan_dispatches

_PIECE_SIZE = 8 << 20  # elements of each array: enough to fill a large GPU, and 32 MB to keep
_PIECE_PRODUCTS = 1 << 35  # a slow GPU does these well before a desktop's watchdog resets it
_OPERAND_BUFFERS = ("first", "second", "bias")


class Piece(NamedTuple):
    uploads: dict[str, np.ndarray]  # by buffer; one that is left out keeps its contents
    dispatches: list[Dispatch]
    download: np.ndarray | None  # where the result goes, once it is complete


class _Array(NamedTuple):
    data: np.ndarray  # (own items, images or 1, elements)
    own_items: np.ndarray  # which of them each item of the batch uses

    def part(self, items: slice, images: slice) -> np.ndarray:
        """Has one item if all share it. It is a view, unless only some do."""
        data = self.data[:, images] if self.data.shape[1] > 1 else self.data
        chosen = self.own_items[items]
        for count, step in ((1, 0), (len(chosen), 1)):
            if (np.diff(chosen) == step).all():
                return data[chosen[0] : chosen[0] + count]
        return data[chosen]


def cut_into_pieces(
    problem: Problem,
    operands: Sequence[np.ndarray],
    result: np.ndarray,
    capacity: int,
) -> Iterator[Piece]:
    """No array may be empty, and one image or set of weights must fit `capacity` elements."""
    arrays = _as_items_and_images(problem, operands, result)
    items, images = len(arrays[0].own_items), arrays[0].data.shape[1]
    room = min(_PIECE_SIZE, _PIECE_PRODUCTS // problem.window, capacity)
    image_step = _even_step(images, room // max(problem.x.outer, problem.y.outer))
    item_size = max(array.data[0].size for array in arrays)
    item_step = _even_step(items, room // item_size)

    has_bias = len(operands) > 2
    held: dict[str, np.ndarray] = {}
    for item in range(0, items, item_step):
        for image in range(0, images, image_step):
            *inputs, output = (
                array.part(slice(item, item + item_step), slice(image, image + image_step))
                for array in arrays
            )
            steps = [part[0].size if len(part) > 1 else 0 for part in inputs]
            launch = Launch(
                items=len(output),
                images=inputs[0].shape[1],
                first_step=steps[0],
                second_step=steps[1],
                bias_step=steps[2] if has_bias else 0,
                result_step=output[0].size,
                accumulates=problem.is_weight_gradient and image > 0,
            )
            fields, dispatches = plan_dispatches(problem, launch, has_bias, capacity)
            needed = dict(zip(_OPERAND_BUFFERS, inputs, strict=False))
            uploads = {name: a for name, a in needed.items() if not _is_same(a, held.get(name))}
            held = needed
            is_complete = not problem.is_weight_gradient or image + image_step >= images
            yield Piece({"launch": fields, **uploads}, dispatches, output if is_complete else None)


def _as_items_and_images(
    problem: Problem, operands: Sequence[np.ndarray], result: np.ndarray
) -> list[_Array]:
    batch = result.shape[: -4 if problem.is_weight_gradient else -3]
    # On several devices a shared operand comes in several copies, of which any will do.
    arrays = [
        a[tuple(slice(None if n == full else 1) for n, full in zip(a.shape, batch, strict=False))]
        for a in (*operands, result)
    ]
    item_rank = len(batch)
    if problem.is_weight_gradient:  # the images are the axes that are summed over
        image_rank = operands[0].ndim - 3
        image_ranks = [image_rank, image_rank, item_rank]
    else:
        while item_rank and all(a.shape[item_rank - 1] == 1 for a in arrays[1:-1]):
            item_rank -= 1
        image_ranks = [len(batch)] * len(arrays)

    items = batch[:item_rank]

    def flatten(array: np.ndarray, image_rank: int) -> _Array:
        own = array.shape[:item_rank]
        data = array.reshape(math.prod(own), math.prod(array.shape[item_rank:image_rank]), -1)
        return _Array(data, np.broadcast_to(np.arange(len(data)).reshape(own), items).ravel())

    return list(map(flatten, arrays, image_ranks))


def _even_step(count: int, most: int) -> int:
    return ceil_div(count, ceil_div(count, max(most, 1)))


def _is_same(array: np.ndarray, other: np.ndarray | None) -> bool:
    return other is not None and array.__array_interface__ == other.__array_interface__
