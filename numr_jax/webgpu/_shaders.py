"""Chooses the shader for one piece of a problem, with its tiles and its slices."""

import math
from typing import Any, NamedTuple

import numpy as np

from numr_jax.webgpu._problem import Problem, ceil_div
from numr_jax.webgpu._source import Shader

_THREADS = 256  # the most in a workgroup that every adapter allows
# With fewer threads than a large GPU holds, sums are cut into slices. It holds fewer of the dense
# shader's, which need more registers.
_BUSY_DENSE_THREADS = 1 << 16
_BUSY_DEPTHWISE_THREADS = 1 << 18
_SHORTEST_SLICE = 128  # products; a shorter slice costs more to store and add than it gains
_LONGEST_SLICE = 8192  # products; float32 sums this many with an error near 1e-6
_SLICES_PER_LANE = 8  # in sum.wgsl, before it pays to share an element among more threads

_SMALL_GROUP = 16  # channels times filters; up to here a tile of the product is mostly empty
_TILE_SIDE = 128  # with 8x8 sums in each thread, as many as its registers hold
_TILE_AREA = 1024  # at least, which gives a workgroup 64 threads
_STEP = 8  # the depth that is staged at once

_STRIP = 8  # outputs of a depthwise thread
_CONTIGUOUS_STRIP = 4  # along the innermost axis, where longer ones spread a load over more lines
_MOST_TAPS = 8  # of a column that are held at once
_MOST_SPAN = 32  # inputs that are held at once
_MOST_UNROLLED = 25  # taps; the columns of a larger window are looped over


class Launch(NamedTuple):
    """Mirrors bindings.wgsl, where the fields are described."""

    items: int
    images: int
    first_step: int
    second_step: int
    bias_step: int
    result_step: int
    accumulates: bool
    slices: int = 1
    lanes: int = 1

    @property
    def result_size(self) -> int:
        return self.items * self.result_step


class Dispatch(NamedTuple):
    shader: Shader
    workgroups: int
    first: str  # the names of the buffers that are bound as `first` and `result`
    result: str
    result_size: int
    clears: bool = False  # whether the shader leaves elements unwritten that must be zero


class _Choice(NamedTuple):
    files: tuple[str, ...]
    constants: dict[str, Any]  # THREADS among them
    threads: int  # for one slice
    depth: int  # the products in a sum, or 1 if the shader cannot cut it


def plan_dispatches(
    problem: Problem, launch: Launch, has_bias: bool, capacity: int
) -> tuple[np.ndarray, list[Dispatch]]:
    """Returns the contents of the buffer `launch`, and what to run. A buffer holds `capacity`."""
    if _has_small_groups(problem):
        if problem.rows.output < min(_CONTIGUOUS_STRIP, problem.columns.output):
            problem = problem.with_axes_exchanged()  # strips run down the rows
        choice, busy = _depthwise(problem, launch), _BUSY_DEPTHWISE_THREADS
    else:
        choice, busy = _dense(problem, launch), _BUSY_DENSE_THREADS
    to_fill = min(busy // choice.threads, choice.depth // _SHORTEST_SLICE)
    slices = max(ceil_div(choice.depth, _LONGEST_SLICE), to_fill)
    slices = min(slices, capacity // launch.result_size)
    lanes = min(_power_of_two(ceil_div(slices, _SLICES_PER_LANE)), _THREADS)
    is_summed = slices > 1 or launch.accumulates

    constants = {
        name.upper(): value
        for name, value in problem._asdict().items()
        if not isinstance(value, np.ndarray)
    }
    constants |= {"HAS_BIAS": has_bias, **choice.constants}
    dispatches = [
        Dispatch(
            Shader(("bindings", "geometry", *choice.files), tuple(constants.items())),
            ceil_div(slices * choice.threads, constants["THREADS"]),
            "first",
            "slices" if is_summed else "result",
            slices * launch.result_size,
            # A tap may belong to no phase.
            problem.is_weight_gradient and (problem.rows.is_spread or problem.columns.is_spread),
        )
    ]
    if is_summed:
        shader = Shader(("bindings", "sum"), (("THREADS", _THREADS),))
        workgroups = ceil_div(launch.result_size * lanes, _THREADS)
        dispatches.append(Dispatch(shader, workgroups, "slices", "result", launch.result_size))
    fields = [*launch._replace(slices=slices, lanes=lanes), 0]  # the table is aligned to 8 bytes
    tables = problem.row_phases, problem.column_phases
    return np.concatenate([np.array(fields, np.uint32), *tables], axis=None), dispatches


def _has_small_groups(problem: Problem) -> bool:
    if problem.window > _LONGEST_SLICE and not problem.is_weight_gradient:
        return False  # only the product can cut a window into slices
    sizes = problem.channels, problem.filters
    return min(sizes) == 1 or math.prod(sizes) <= _SMALL_GROUP


def _dense(problem: Problem, launch: Launch) -> _Choice:
    pixels = launch.images * problem.rows.phase_outputs * problem.columns.phase_outputs
    lines, depth = pixels, problem.window
    if problem.is_weight_gradient:
        lines, depth = depth, lines
    tile_filters = _tile_side(problem.filters)
    tile_lines = max(_tile_side(lines), min(_TILE_AREA // tile_filters, _TILE_SIDE))
    line_quads, filter_quads = tile_lines // 4, tile_filters // 4
    # A thread takes a second quad where the tile would otherwise need too many threads.
    own_line_quads = 2 if line_quads * filter_quads > _THREADS and line_quads >= filter_quads else 1
    own_filter_quads = 2 if line_quads * filter_quads > _THREADS * own_line_quads else 1
    threads = line_quads * filter_quads // (own_line_quads * own_filter_quads)
    tiles = ceil_div(lines, tile_lines) * ceil_div(problem.filters, tile_filters)
    products = launch.items * problem.groups * problem.rows.phases * problem.columns.phases
    constants = {
        "THREADS": threads,
        "STEP": _STEP,
        "LINE_QUADS": line_quads,
        "FILTER_QUADS": filter_quads,
        "OWN_LINE_QUADS": own_line_quads,
        "OWN_FILTER_QUADS": own_filter_quads,
        "LINE_LOADS": ceil_div(line_quads * _STEP, threads),
        "FILTER_LOADS": ceil_div(filter_quads * _STEP, threads),
    }
    return _Choice(("dense",), constants, products * tiles * threads, depth)


def _tile_side(length: int) -> int:
    """The longest, unless half of it leaves a good deal less of the last tile empty."""
    side = min(max(_power_of_two(length), 8), _TILE_SIDE)
    whole, halved = (ceil_div(length, n) * n for n in (side, side // 2))
    return side // 2 if side == _TILE_SIDE and 4 * halved <= 3 * whole else side


def _depthwise(problem: Problem, launch: Launch) -> _Choice:
    rows, columns = problem.rows, problem.columns
    strip = _even_part(rows.phase_outputs, _CONTIGUOUS_STRIP if problem.y.row == 1 else _STRIP)
    taps = _even_part(rows.phase_taps, _MOST_TAPS)
    span_stride = math.gcd(rows.stride, rows.dilation)
    span = ((strip - 1) * rows.stride + (taps - 1) * rows.dilation) // span_stride + 1
    if span > min(_MOST_SPAN, strip * taps):  # too far apart to share inputs
        taps, span_stride, span = 1, rows.stride, strip
    constants = {
        "THREADS": _THREADS,
        "STRIP": strip,
        "TAPS": taps,
        "TAP_COLUMNS": columns.phase_taps if taps * columns.phase_taps <= _MOST_UNROLLED else 1,
        "SPAN": span,
        "SPAN_STRIDE": span_stride,
        "OUTPUT_SPACING": rows.stride // span_stride,
        "TAP_SPACING": rows.dilation // span_stride,
    }
    planes = launch.items * problem.groups * problem.filters * rows.phases
    if not problem.is_weight_gradient:
        strips = launch.images * ceil_div(rows.phase_outputs, strip) * columns.output
        return _Choice(("strip", "depthwise"), constants, planes * strips, 1)
    blocks = ceil_div(rows.phase_taps, taps) * columns.phases * columns.phase_taps
    depth = launch.images * rows.phase_outputs * columns.phase_outputs
    threads = planes * problem.channels * blocks
    return _Choice(("strip", "depthwise_gradient"), constants, threads, depth)


def _even_part(length: int, most: int) -> int:
    """The size of the fewest equal parts, of at most `most`, that cover `length`."""
    return ceil_div(length, ceil_div(length, most))


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
