"""conv_general_dilated: from any of lax's layouts and groupings to the kernels' own."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from numr_jax._arguments import as_array, as_integer, is_native_float
from numr_jax._conv_arguments import check_axes, hashable, per_axis, with_padding
from numr_jax._conv_geometry import Axis, Geometry, with_named_padding
from numr_jax._conv_kernels import NATIVE, Passes, convolve
from numr_jax._weak_types import weak_if_all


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

    `precision="highest"` turns Winograd's algorithm off, and on a GPU TensorFloat-32.

    >>> x, w = jnp.array([[[1.0, 2.0]]]), jnp.ones((1, 1, 2))
    >>> nx.conv_general_dilated(x, w, (1,), [(1, 1)], lhs_dilation=(2,)).tolist()
    [[[1.0, 1.0, 2.0, 2.0]]]
    """
    axes = window_strides, padding, lhs_dilation, rhs_dilation, dimension_numbers
    groups = feature_group_count, batch_group_count
    return general_conv_on(
        NATIVE, lhs, rhs, axes, groups, precision, preferred_element_type, out_sharding
    )


def general_conv_on(
    passes: Passes, lhs: Any, rhs: Any, axes: tuple, groups: tuple, precision: Any, *result: Any
) -> jax.Array:
    """`conv_general_dilated` on any back end, with its arguments in their order."""
    counts = map(as_integer, ("feature_group_count", "batch_group_count"), groups)
    return _conv_general_dilated(
        lhs, rhs, passes, *hashable(axes), *counts, hashable(precision), *result
    )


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
        per_axis(name, 1 if value is None else value, rank, shapes) for name, value in named.items()
    ]
    sizes = [lhs.shape[i] for i in x_axes[2:]], [rhs.shape[i] for i in w_axes[2:]]
    axes = [Axis(*values) for values in zip(*sizes, *steps, strict=True)]
    check_axes(axes, shapes)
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
        axes = with_padding(axes, tuple(map(tuple, padding)), shapes)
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
