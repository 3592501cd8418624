"""The rule for JAX's convolution, which is also how JAX writes both of its gradients."""

from functools import partial
from typing import Any

import jax
import numpy as np
from jax import lax

from numr_jax._accelerate.replacement import Replacement, require_native, volume
from numr_jax._conv_general import conv_general_dilated
from numr_jax._conv_geometry import Axis
from numr_jax._cuda import Declined

# Where a kernel draws level with XLA, which writes small windows out and has a good matrix product.
_LEAST_PRODUCTS = 32768
_LEAST_GROUPED_PRODUCTS = 8192
_LEAST_PIXELS = 32  # to fill vectors, and to repay packing the weights of a dense convolution
_LEAST_GRADIENT_PIXELS = 128  # to repay writing a dense one's weight gradient twice
_FEW_CHANNELS = 16  # under a vector's worth
_MANY_CHANNELS = 512
_MOST_FUSED_TAPS = 8  # of a window on a single signal


def replace_conv(lhs: Any, rhs: Any, **params: Any) -> Replacement:
    require_native(lhs, rhs, floats=True)
    if lhs.ndim > 4:
        raise Declined(f"there is no kernel for {lhs.ndim - 2} spatial axes")
    lhs_spec, rhs_spec, _ = params["dimension_numbers"]
    names = ("window_strides", "rhs_dilation", "lhs_dilation")
    sizes = [lhs.shape[i] for i in lhs_spec[2:]], [rhs.shape[i] for i in rhs_spec[2:]]
    fields = *sizes, *(params[name] for name in names), *zip(*params["padding"], strict=True)
    axes = [Axis(*values) for values in zip(*fields, strict=True)]
    taps, pixels = volume([a.taps for a in axes]), volume([a.output for a in axes])
    images, filters, channels = (
        volume([size]) for size in (lhs.shape[lhs_spec[0]], *(rhs.shape[i] for i in rhs_spec[:2]))
    )
    images //= params["batch_group_count"]
    filters_per_group = filters // (params["feature_group_count"] * params["batch_group_count"])
    is_dense = filters == filters_per_group
    least = _LEAST_PRODUCTS if is_dense else _LEAST_GROUPED_PRODUCTS
    worth = images * pixels * filters * channels * taps / least
    native: Any = partial(conv_general_dilated, **params)

    # JAX puts the batch where the channels belong, which gives its weight gradients away.
    is_gradient = params["batch_group_count"] > 1 or (lhs_spec[0] > lhs_spec[1] and taps > pixels)
    batch_axes = lhs_spec[0], None
    if is_gradient and pixels:
        native = partial(_as_weight_gradient, axes=axes, **params)
        images, channels, taps, pixels = channels, images, pixels, taps
        batch_axes = lhs_spec[1], rhs_spec[1]
    for aval, batch_axis in zip((lhs, rhs), batch_axes, strict=True):
        if any(names for axis, names in enumerate(aval.sharding.spec) if axis != batch_axis):
            raise Declined("a kernel would have to gather a sharded axis")
    if is_dense:
        narrow = min(channels, filters) < _FEW_CHANNELS
        if narrow and (taps == 1 or (filters < _FEW_CHANNELS and channels >= _MANY_CHANNELS)):
            raise Declined("XLA's matrix product is as fast with this few channels")
        if channels * filters == 1 and taps <= _MOST_FUSED_TAPS:
            raise Declined("XLA fuses so short a filter with its neighbours")
        least = _LEAST_GRADIENT_PIXELS if is_gradient else _LEAST_PIXELS
        worth = min(worth, images * pixels / least)
    return Replacement(lambda lhs, rhs: [native(lhs, rhs)], worth)


def _as_weight_gradient(
    x: jax.Array,
    dy: jax.Array,
    *,
    axes: list[Axis],
    dimension_numbers: lax.ConvDimensionNumbers,
    feature_group_count: int,
    batch_group_count: int,
    precision: Any,
    preferred_element_type: Any,
    **_: Any,
) -> jax.Array:
    """Any convolution is the weight gradient of one in which taps and outputs change places."""
    lhs_spec, rhs_spec, out_spec = dimension_numbers
    x_spec, y_spec, w_spec = ((spec[1], spec[0], *spec[2:]) for spec in dimension_numbers)
    forward = partial(
        conv_general_dilated,
        window_strides=[a.dilation for a in axes],
        # Without what the last window leaves unread, the output is exactly as large as dy.
        padding=[(a.low, a.high - (a.padded - a.reach - 1) % a.stride) for a in axes],
        lhs_dilation=[a.input_dilation for a in axes],
        rhs_dilation=[a.stride for a in axes],
        dimension_numbers=lax.ConvDimensionNumbers(x_spec, w_spec, y_spec),
        feature_group_count=batch_group_count,
        precision=precision,
    )

    def gradient(x: jax.Array, dy: jax.Array) -> jax.Array:
        sizes = [dy.shape[rhs_spec[0]], x.shape[lhs_spec[0]] // batch_group_count]
        sizes += [a.output for a in axes]
        shape = [sizes[i] for i in np.argsort(w_spec)]
        dtype = preferred_element_type or x.dtype
        whole = jax.typeof(x).sharding.update(spec=jax.P())
        unknown = jax.typeof(x).update(shape=shape, dtype=dtype, sharding=whole)
        return jax.linear_transpose(partial(forward, x.astype(dtype)), unknown)(dy.astype(dtype))[0]

    if feature_group_count == 1:
        return gradient(x, dy)
    # These groups are a batch of separate gradients, as vmap makes them.
    places = lhs_spec[1], rhs_spec[0]
    parts = [
        array.reshape(*array.shape[:at], feature_group_count, -1, *array.shape[at + 1 :])
        for array, at in zip((x, dy), places, strict=True)
    ]
    gradients = jax.vmap(gradient, places, out_spec[1])(*parts)
    return lax.collapse(gradients, out_spec[1], out_spec[1] + 2)
