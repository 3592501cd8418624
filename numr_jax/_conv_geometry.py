"""One description of a 2-D convolution, for all passes. A 1-D one has a single row."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import max_dim


class Axis(NamedTuple):
    """One spatial axis, in `lax.conv_general_dilated`'s terms."""

    input: int
    taps: int
    stride: int = 1
    dilation: int = 1
    input_dilation: int = 1
    low: int = 0
    high: int = 0

    @property
    def padded(self) -> int:
        return max_dim((self.input - 1) * self.input_dilation + 1, 0) + self.low + self.high

    @property
    def reach(self) -> int:
        """The distance from the window's first tap to its last."""
        return (self.taps - 1) * self.dilation

    @property
    def output(self) -> int:
        return max_dim((self.padded - self.reach - 1) // self.stride + 1, 0)


class Geometry(NamedTuple):
    """Images are (C, H, W) or, with channels last, (H, W, C). Weights are OIHW or HWIO."""

    groups: int
    in_channels: int
    out_channels: int
    x_channels_last: bool
    w_channels_last: bool
    y_channels_last: bool
    rows: Axis
    columns: Axis

    @property
    def x_shape(self) -> tuple[int, ...]:
        return _image(self.in_channels, self.rows.input, self.columns.input, self.x_channels_last)

    @property
    def y_shape(self) -> tuple[int, ...]:
        return _image(
            self.out_channels, self.rows.output, self.columns.output, self.y_channels_last
        )

    @property
    def w_shape(self) -> tuple[int, ...]:
        filters, channels = self.out_channels, self.in_channels // self.groups
        taps = (self.rows.taps, self.columns.taps)
        return (*taps, channels, filters) if self.w_channels_last else (filters, channels, *taps)

    @property
    def is_1d(self) -> bool:
        return self.rows == Axis(1, 1)

    def as_attribute(self) -> tuple[int, ...]:
        """The order is that of `Attributes` in ffi/handlers/conv.cc."""
        return (
            *self[:6],
            *(n for axis in (self.rows, self.columns) for n in (*axis[:-1], axis.output)),
        )

    def stock(self, x: jax.Array, w: jax.Array, precision: Any) -> jax.Array:
        """The same convolution by `lax`, of a batch of images."""
        lasts = self.x_channels_last, self.w_channels_last, self.y_channels_last
        layouts = zip(lasts, ("NHWC", "HWIO", "NHWC"), ("NCHW", "OIHW", "NCHW"), strict=True)
        names = [last if is_last else first for is_last, last, first in layouts]
        rows = [name.index("H") for name in names]
        # As a single row, a 1-D convolution can get a slower kernel from cuDNN.
        flat = self.is_1d
        axes = [self.columns] if flat else [self.rows, self.columns]
        y = lax.conv_general_dilated(
            x.squeeze(rows[0]) if flat else x,
            w.squeeze(rows[1]) if flat else w,
            window_strides=[axis.stride for axis in axes],
            padding=[(axis.low, axis.high) for axis in axes],
            lhs_dilation=[axis.input_dilation for axis in axes],
            rhs_dilation=[axis.dilation for axis in axes],
            dimension_numbers=tuple(name.replace("H", "") if flat else name for name in names),  # type: ignore[arg-type]
            feature_group_count=self.groups,
            precision=precision,
        )
        return lax.expand_dims(y, [rows[2]]) if flat else y


def with_named_padding(axis: Axis, name: str) -> Axis:
    """Applies "valid", "same" or another of XLA's names."""
    ((low, high),) = lax.padtype_to_pads([axis.input], [axis.reach + 1], [axis.stride], name)
    return axis._replace(low=low, high=high)


def without_dilation(
    geometry: Geometry, x: jax.Array, y: jax.Array
) -> tuple[Geometry, jax.Array, jax.Array]:
    """Deals each image of a batch out into several, on which the same weights act undilated.

    That is done along each axis whose stride divides its dilation. Zeros fill the last places.
    """

    def deal(batch: jax.Array, at: int, low: int, length: int, hands: int, step: int) -> jax.Array:
        padding = [(0, 0, 0)] * batch.ndim
        padding[at] = (low, length * hands * step - low - batch.shape[at], 0)
        batch = lax.pad(batch, np.zeros((), batch.dtype), padding)
        batch = lax.slice_in_dim(batch, None, None, step, at)
        batch = batch.reshape(*batch.shape[:at], length, hands, *batch.shape[at + 1 :])
        return lax.collapse(jnp.moveaxis(batch, at + 1, 1), 0, 2)

    for i, (name, axis) in enumerate([("rows", geometry.rows), ("columns", geometry.columns)]):
        if (
            axis.dilation == 1
            or axis.taps == 1
            or axis.input_dilation > 1
            or axis.dilation % axis.stride
        ):
            continue
        hands = axis.dilation // axis.stride
        outputs = -(-axis.output // hands)
        dense = Axis(outputs + axis.taps - 1, axis.taps)
        x = deal(x, i + 2 - geometry.x_channels_last, axis.low, dense.input, hands, axis.stride)
        y = deal(y, i + 2 - geometry.y_channels_last, 0, outputs, hands, 1)
        geometry = geometry._replace(**{name: dense})  # type: ignore[arg-type]
    return geometry, x, y


def _image(channels: int, height: int, width: int, channels_last: bool) -> tuple[int, ...]:
    return (height, width, channels) if channels_last else (channels, height, width)
