"""A pass of a convolution as the shaders see it. `Axis` and `Strides` mirror geometry.wgsl."""

import math
from typing import NamedTuple

import numpy as np

from numr_jax import _conv_geometry
from numr_jax._conv_geometry import Geometry


class Axis(NamedTuple):
    """A spatial axis, cut into phases.

    If the input is spread out by zeros, as in a transposed convolution or the gradient of a strided
    one, every `phases`th output uses the same few taps, `tap_step` apart. Each such phase is a
    plain convolution with this `stride` and `dilation`, so no zero is multiplied.
    """

    input: int
    output: int
    taps: int
    is_spread: bool
    is_reversed: bool  # whether weight k belongs to tap `taps - 1 - k`
    origin: int  # what the first tap of the first output reads, unless the input is spread
    phases: int
    tap_step: int
    phase_outputs: int  # at most
    phase_taps: int  # at most
    stride: int
    dilation: int


class Strides(NamedTuple):
    """In elements. For the weights, `outer` steps between filters; otherwise between images."""

    outer: int
    group: int
    channel: int
    row: int
    column: int


class Problem(NamedTuple):
    """y = conv(x, w), or the gradient of w. Channels and filters count within a group."""

    is_weight_gradient: bool
    groups: int
    channels: int
    filters: int
    rows: Axis
    columns: Axis
    x: Strides
    w: Strides
    y: Strides
    row_phases: np.ndarray  # each one's first tap and origin
    column_phases: np.ndarray

    @property
    def window(self) -> int:
        """The number of products in an output."""
        return self.channels * self.rows.phase_taps * self.columns.phase_taps

    def with_axes_exchanged(self) -> "Problem":
        x, w, y = (s._replace(row=s.column, column=s.row) for s in (self.x, self.w, self.y))
        phases = self.column_phases, self.row_phases
        return Problem(*self[:4], self.columns, self.rows, x, w, y, *phases)


def state_problem(result: str, geometry: Geometry) -> Problem:
    """The pass that gives the array named `result`: "y", or the gradient of "x" or "w"."""
    groups = geometry.groups
    channels, filters = geometry.in_channels // groups, geometry.out_channels // groups
    x = _image_strides(geometry.x_shape, geometry.x_channels_last, channels)
    y = _image_strides(geometry.y_shape, geometry.y_channels_last, filters)
    order = (3, 2, 0, 1) if geometry.w_channels_last else (0, 1, 2, 3)
    per_filter, *others = (math.prod(geometry.w_shape[axis + 1 :]) for axis in order)
    w = Strides(per_filter, filters * per_filter, *others)
    if result == "x":  # a convolution of y's gradient, with the roles exchanged
        x, y, channels, filters = y, x, filters, channels
        w = w._replace(outer=w.channel, channel=w.outer)
    (rows, row_phases), (columns, column_phases) = (
        _cut_into_phases(axis, result == "x") for axis in (geometry.rows, geometry.columns)
    )
    return Problem(
        result == "w", groups, channels, filters, rows, columns, x, w, y, row_phases, column_phases
    )


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _image_strides(shape: tuple[int, ...], channels_last: bool, per_group: int) -> Strides:
    order = (2, 0, 1) if channels_last else (0, 1, 2)
    channel, row, column = (math.prod(shape[axis + 1 :]) for axis in order)
    return Strides(math.prod(shape), per_group * channel, channel, row, column)


def _cut_into_phases(axis: _conv_geometry.Axis, transposed: bool) -> tuple[Axis, np.ndarray]:
    inputs, outputs, taps, origin = axis.input, axis.output, axis.taps, -axis.low
    # A step that is never taken may be of any size, which would not fit the shaders' integers.
    stride = axis.stride if outputs > 1 else 1
    spread = axis.input_dilation if inputs > 1 else 1
    dilation = axis.dilation if taps > 1 else 1
    if transposed:
        inputs, outputs, stride, spread = outputs, inputs, spread, stride
        origin = axis.low - axis.reach

    # Output i meets an input at tap t where `spread` divides origin + i * stride + t * dilation.
    stride_factor, dilation_factor = math.gcd(stride, spread), math.gcd(dilation, spread)
    phases, tap_step = min(spread // stride_factor, outputs), spread // dilation_factor
    starts = origin + stride * np.arange(phases, dtype=np.int64)
    first_taps = -starts // dilation_factor * pow(dilation // dilation_factor, -1, tap_step)
    first_taps = np.where(starts % dilation_factor == 0, first_taps % tap_step, taps)
    table = np.stack([first_taps, (starts + first_taps * dilation) // spread], axis=1)
    return Axis(
        inputs,
        outputs,
        taps,
        is_spread=spread > 1,
        is_reversed=transposed,
        origin=origin,
        phases=phases,
        tap_step=tap_step,
        phase_outputs=ceil_div(outputs, phases),
        phase_taps=ceil_div(taps, tap_step),
        stride=stride // stride_factor,
        dilation=dilation // dilation_factor,
    ), table.astype(np.uint32)
