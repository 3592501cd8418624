"""conv1d, conv2d, depthwise_conv2d and conv_general_dilated: their arguments and layouts."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Number
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.export import is_symbolic_dim
from jax.typing import ArrayLike, DTypeLike

from numr_jax._arguments import as_array, as_integer, is_native_float
from numr_jax._conv_geometry import Axis, Geometry, with_named_padding
from numr_jax._conv_kernels import NATIVE, Passes, convolve
from numr_jax._weak_types import weak_if_all

PerAxis = int | Sequence[int]
Padding = str | int | Sequence[int | Sequence[int]]

_LIMIT = 2**31  # on strides, dilations and paddings, so that the kernels' positions cannot overflow


def conv1d(
    x: ArrayLike,
    w: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = "valid",
    dilation: PerAxis = 1,
    groups: int = 1,
    channels_last: bool = False,
) -> jax.Array:
    """Cross-correlates `x` of shape `(*batch, C, L)` with `w` of shape `(O, C / groups, K)`.

    The arguments are those of `conv2d`. `padding` may also be a bare `(low, high)` or "causal". No
    bit of an output depends on an input outside its window.

    >>> nx.conv1d(jnp.array([[1.0, 2, 3]]), jnp.ones((1, 1, 2)), padding="causal").tolist()
    [[1.0, 3.0, 5.0]]
    """
    return conv_on(NATIVE, 1, x, w, bias, (stride, padding, dilation, groups), channels_last)


def conv2d(
    x: ArrayLike,
    w: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = "valid",
    dilation: PerAxis = 1,
    groups: int = 1,
    channels_last: bool = False,
) -> jax.Array:
    """Cross-correlates images with a bank of filters.

    Args:
      x: Shape `(*batch, C, H, W)`, with any number of batch axes.
      w: Shape `(O, C / groups, KH, KW)`.
      bias: Shape `(O,)`. It is added before a half-precision result is rounded.
      stride, dilation: An int, or one per axis.
      padding: "valid", "same", an int, or per axis an int or a `(low, high)` pair. It is made of
        zeros, and negative padding crops.
      groups: How many independent groups the channels form.
      channels_last: Whether `x` is `(*batch, H, W, C)` and `w` is `(KH, KW, C / groups, O)`.

    >>> nx.conv2d(jnp.ones((8, 3, 32, 32)), jnp.ones((16, 3, 3, 3)), stride=2, padding="same").shape
    (8, 16, 16, 16)
    """
    return conv_on(NATIVE, 2, x, w, bias, (stride, padding, dilation, groups), channels_last)


def depthwise_conv2d(
    x: ArrayLike,
    w: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = "valid",
    dilation: PerAxis = 1,
    channels_last: bool = False,
) -> jax.Array:
    """`conv2d` with a group per channel: `w` has shape `(C * multiplier, 1, KH, KW)`.

    >>> w = jnp.array([1.0, 2.0]).reshape(2, 1, 1, 1)
    >>> nx.depthwise_conv2d(jnp.ones((2, 1, 2)), w).tolist()
    [[[1.0, 1.0]], [[2.0, 2.0]]]
    """
    return conv_on(NATIVE, 2, x, w, bias, (stride, padding, dilation, None), channels_last)


def conv_general_dilated(
    lhs: ArrayLike,
    rhs: ArrayLike,
    window_strides: Sequence[int],
    padding: str | Sequence[tuple[int, int]],
    lhs_dilation: Sequence[int] | None = None,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: Any = None,
    feature_group_count: int = 1,
    batch_group_count: int = 1,
    precision: Any = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: Any = None,
) -> jax.Array:
    """A drop-in for `jax.lax.conv_general_dilated`, such as Flax's `Conv` layers take as a hook.

    `precision="highest"` turns Winograd's algorithm off.

    >>> x, w = jnp.array([[[1.0, 2.0]]]), jnp.ones((1, 1, 2))
    >>> nx.conv_general_dilated(x, w, (1,), [(1, 1)], lhs_dilation=(2,)).tolist()
    [[[1.0, 1.0, 2.0, 2.0]]]
    """
    axes = window_strides, padding, lhs_dilation, rhs_dilation, dimension_numbers
    groups = feature_group_count, batch_group_count
    return general_conv_on(
        NATIVE, lhs, rhs, axes, groups, precision, preferred_element_type, out_sharding
    )


def conv_on(
    passes: Passes, rank: int, x: Any, w: Any, bias: Any, options: tuple, channels_last: bool
) -> jax.Array:
    """On any back end. `options` are the stride, padding, dilation and groups (None: depthwise)."""
    return _conv(x, w, bias, rank, *_hashable(options), channels_last, passes)


def general_conv_on(
    passes: Passes, lhs: Any, rhs: Any, axes: tuple, groups: tuple, precision: Any, *result: Any
) -> jax.Array:
    """`conv_general_dilated` on any back end, with its arguments in their order."""
    counts = map(as_integer, ("feature_group_count", "batch_group_count"), groups)
    return _conv_general_dilated(
        lhs, rhs, passes, *_hashable(axes), *counts, _hashable(precision), *result
    )


@dataclass(frozen=True)
class _NotAnInteger:
    """Keeps `jit` from taking 2.0 for the 2 of an earlier call, so that it is always refused."""

    value: Number

    def __repr__(self) -> str:
        return repr(self.value)


def _hashable(value: Any) -> Any:
    if type(value) in (tuple, list, range, zip, map):
        return tuple(map(_hashable, value))
    if isinstance(value, int):
        return int(value)
    if hasattr(value, "tolist"):
        return _hashable(value.tolist())
    return _NotAnInteger(value) if isinstance(value, Number) else value


@partial(jax.jit, static_argnums=range(3, 10))
def _conv(
    x: Any,
    w: Any,
    bias: Any,
    rank: int,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: Any,
    channels_last: bool,
    passes: Passes,
) -> jax.Array:
    x, w = as_array("x", x), as_array("w", w)
    bias = None if bias is None else as_array("bias", bias)
    shapes = f"x of shape {x.shape} and w of shape {w.shape}"
    if x.ndim < rank + 1 or w.ndim != rank + 2:
        raise ValueError(f"x needs at least {rank + 1} axes and w exactly {rank + 2}; got {shapes}")
    if channels_last:
        (*lengths, channels), (*taps, per_group, filters) = x.shape[-rank - 1 :], w.shape
    else:
        (channels, *lengths), (filters, per_group, *taps) = x.shape[-rank - 1 :], w.shape
    if groups is None and not channels:  # depthwise, with nothing to convolve
        w, per_group = w[..., :0, :] if channels_last else w[:, :0], 0
    groups = max(channels, 1) if groups is None else as_integer("groups", groups)

    if groups < 1 or channels % groups or filters % groups:
        raise ValueError(
            f"groups={groups} must be positive and divide both the {channels} input channels and"
            f" the {filters} output channels; got {shapes}"
        )
    if per_group != channels // groups:
        raise ValueError(
            f"w must have {channels // groups} input channels for groups={groups}; got {shapes}"
        )
    if bias is not None and bias.shape != (filters,):
        raise ValueError(f"bias must have shape ({filters},); got {bias.shape} with {shapes}")

    steps = _per_axis("stride", stride, rank, shapes), _per_axis("dilation", dilation, rank, shapes)
    axes = _pad(
        [Axis(*values) for values in zip(lengths, taps, *steps, strict=True)], padding, shapes
    )
    _check_axes(axes, shapes)
    layouts = [bool(channels_last)] * 3
    geometry = Geometry(groups, channels, filters, *layouts, *[Axis(1, 1), *axes][-2:])  # type: ignore[call-arg, arg-type]
    given = [array for array in (x, w, bias) if array is not None]
    dtype = jnp.result_type(*given)
    x = x.astype(dtype).reshape(*x.shape[: -rank - 1], *geometry.x_shape)
    w = w.astype(dtype).reshape(geometry.w_shape)
    y = convolve(x, w, None if bias is None else bias.astype(dtype), geometry, dtype, None, passes)
    return weak_if_all(y if rank == 2 else y.squeeze(-3 if channels_last else -2), *given)


def _per_axis(name: str, value: Any, rank: int, shapes: str) -> list[int]:
    values = value if isinstance(value, tuple) else (value,) * rank
    if len(values) != rank:
        raise ValueError(f"{name} must be an int or {rank} of them; got {value} with {shapes}")
    return [as_integer(name, item) for item in values]


def _pad(axes: Sequence[Axis], padding: Any, shapes: str) -> list[Axis]:
    _check_axes(axes, shapes)
    names = ("valid", "same", "causal")[: 4 - len(axes)]
    if isinstance(padding, str) and padding.lower() in names:
        if padding.lower() == "causal":
            return [axes[0]._replace(low=axes[0].reach)]
        return [with_named_padding(axis, padding) for axis in axes]
    entries = padding if isinstance(padding, tuple) else (padding,) * len(axes)
    if len(axes) == 1 and len(entries) == 2:
        entries = (entries,)
    pairs = [entry if isinstance(entry, tuple) else (entry, entry) for entry in entries]
    if len(pairs) != len(axes) or any([type(n) for n in pair] != [int, int] for pair in pairs):
        raise ValueError(
            f"padding must be one of {names}, an int, or for each of {len(axes)} axes an int or a"
            f" (low, high) pair; got {padding!r} with {shapes}"
        )
    return [
        axis._replace(low=low, high=high) for axis, (low, high) in zip(axes, pairs, strict=True)
    ]


def _check_axes(axes: Sequence[Axis], shapes: str) -> None:
    names = {
        "taps": "the window",
        "stride": "stride",
        "dilation": "dilation",
        "input_dilation": "lhs_dilation",
    }
    for field, name in names.items():
        values = tuple(getattr(axis, field) for axis in axes)
        if not all(is_symbolic_dim(value) or 0 < value < _LIMIT for value in values):
            raise ValueError(f"{name} must be positive and below 2**31; got {values} with {shapes}")
    pairs = [(axis.low, axis.high) for axis in axes]
    if any(not is_symbolic_dim(n) and abs(n) >= _LIMIT for pair in pairs for n in pair):
        raise ValueError(f"padding must be below 2**31 in size; got {pairs} with {shapes}")


@partial(jax.jit, static_argnums=range(2, 13))
def _conv_general_dilated(lhs: Any, rhs: Any, passes: Passes, *arguments: Any) -> jax.Array:
    lhs, rhs = as_array("lhs", lhs), as_array("rhs", rhs)
    strides, padding, spreads, dilations, numbers, groups, batch_groups, precision, _, sharding = (
        arguments
    )
    rank, shapes = lhs.ndim - 2, f"lhs of shape {lhs.shape} and rhs of shape {rhs.shape}"
    if rank < 0 or rhs.ndim != lhs.ndim:
        raise ValueError(f"lhs and rhs must have equally many axes, and at least 2; got {shapes}")
    x_axes, w_axes, y_axes = lax.conv_dimension_numbers(lhs.shape, rhs.shape, numbers)
    named = {"window_strides": strides, "rhs_dilation": dilations, "lhs_dilation": spreads}
    steps = [
        _per_axis(name, 1 if value is None else value, rank, shapes)
        for name, value in named.items()
    ]
    sizes = [lhs.shape[i] for i in x_axes[2:]], [rhs.shape[i] for i in w_axes[2:]]
    axes = [Axis(*values) for values in zip(*sizes, *steps, strict=True)]
    _check_axes(axes, shapes)
    if isinstance(padding, str) and padding.upper() not in ("VALID", "SAME", "SAME_LOWER"):
        raise ValueError(
            f"padding must be 'VALID', 'SAME', 'SAME_LOWER' or pairs; got {padding!r} with {shapes}"
        )

    def stock(lhs: jax.Array, rhs: jax.Array) -> jax.Array:
        return lax.conv_general_dilated(lhs, rhs, *arguments)

    result = jax.eval_shape(stock, lhs, rhs)  # JAX checks the rest, and gives the result's type
    dtypes = {lhs.dtype, result.dtype}
    if rank > 2 or not all(map(is_native_float, dtypes)):
        return stock(lhs, rhs)
    if isinstance(padding, str):
        axes = [with_named_padding(axis, padding) for axis in axes]
    else:
        axes = _pad(axes, tuple(map(tuple, padding)), shapes)
    if sharding is not None:  # it allows any operand sharding, of which only the batch's can stay
        lhs, rhs = _unshard(lhs, keep=x_axes[0]), _unshard(rhs, keep=None)
    if batch_groups > 1:
        lhs, groups = _batch_groups_as_channels(lhs, batch_groups, *x_axes[:2]), batch_groups

    # Each array takes whichever of the two layouts is nearer its own, and usually is in it already.
    last = [rank > 0 and spec[1] > spec[-1] for spec in (x_axes, w_axes, y_axes)]
    x_order, y_order = (
        [spec[0], *spec[2:], spec[1]] if is_last else spec
        for spec, is_last in ((x_axes, last[0]), (y_axes, last[2]))
    )
    w_order = [*w_axes[2:], w_axes[1], w_axes[0]] if last[1] else w_axes
    channels = lhs.shape[x_axes[1]], rhs.shape[w_axes[0]]
    geometry = Geometry(groups, *channels, *last, *[Axis(1, 1), Axis(1, 1), *axes][-2:])  # type: ignore[call-arg, arg-type]
    x = lhs.transpose(x_order).reshape(lhs.shape[x_axes[0]], *geometry.x_shape)
    w = rhs.transpose(w_order).reshape(geometry.w_shape)
    dtype = result.dtype
    if any(d.itemsize == 8 for d in dtypes):
        x, w, dtype = x.astype(np.float64), w.astype(np.float64), np.dtype(np.float64)
    y = convolve(x, w, None, geometry, dtype, precision, passes).astype(result.dtype)
    y = y.reshape([result.shape[i] for i in y_order]).transpose(np.argsort(y_order).tolist())
    y = weak_if_all(y, result)
    return y if sharding is None else jax.sharding.reshard(y, sharding)


def _unshard(array: jax.Array, keep: int | None) -> jax.Array:
    sharding = jax.typeof(array).sharding
    spec = jax.P(*(names if axis == keep else None for axis, names in enumerate(sharding.spec)))
    return jax.sharding.reshard(array, sharding.update(spec=spec)) if any(sharding.spec) else array


def _batch_groups_as_channels(
    x: jax.Array, groups: int, batch_axis: int, channel_axis: int
) -> jax.Array:
    """Moves group g of the batch to group g of the channels."""
    return jnp.concatenate(jnp.split(x, groups, batch_axis), channel_axis)
