"""The convolutions of `numr_jax`, run as compute shaders on a WebGPU adapter.

They need the extra `webgpu`. Arguments and results are those of the functions of the same names,
except that float64 is refused. Each call moves its arrays to the adapter and its result back.
"""

from collections.abc import Sequence
from typing import Any

import jax
from jax.typing import ArrayLike, DTypeLike

from numr_jax._conv import conv_on
from numr_jax._conv_arguments import Padding, PerAxis
from numr_jax._conv_general import general_conv_on
from numr_jax.webgpu._lowering import WEBGPU

__all__ = ["conv1d", "conv2d", "conv_general_dilated", "depthwise_conv2d"]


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
    """`numr_jax.conv1d` on WebGPU.

    >>> x = jnp.array([[1.0, 2, 3]])
    >>> nx.webgpu.conv1d(x, jnp.ones((1, 1, 2)), padding="causal").tolist()
    [[1.0, 3.0, 5.0]]
    """
    return conv_on(WEBGPU, 1, x, w, bias, (stride, padding, dilation, groups), channels_last)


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
    """`numr_jax.conv2d` on WebGPU.

    >>> nx.webgpu.conv2d(jnp.ones((3, 2, 2)), jnp.ones((1, 3, 2, 2)), jnp.array([0.5])).tolist()
    [[[12.5]]]
    """
    return conv_on(WEBGPU, 2, x, w, bias, (stride, padding, dilation, groups), channels_last)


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
    """`numr_jax.depthwise_conv2d` on WebGPU.

    >>> w = jnp.array([1.0, 2.0]).reshape(2, 1, 1, 1)
    >>> nx.webgpu.depthwise_conv2d(jnp.ones((2, 1, 2)), w).tolist()
    [[[1.0, 1.0]], [[2.0, 2.0]]]
    """
    return conv_on(WEBGPU, 2, x, w, bias, (stride, padding, dilation, None), channels_last)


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
    """`numr_jax.conv_general_dilated` on WebGPU. Every `precision` is that of float32.

    >>> x, w = jnp.array([[[1.0, 2.0]]]), jnp.ones((1, 1, 2))
    >>> nx.webgpu.conv_general_dilated(x, w, (1,), [(1, 1)], lhs_dilation=(2,)).tolist()
    [[[1.0, 1.0, 2.0, 2.0]]]
    """
    axes = window_strides, padding, lhs_dilation, rhs_dilation, dimension_numbers
    groups = feature_group_count, batch_group_count
    return general_conv_on(
        WEBGPU, lhs, rhs, axes, groups, precision, preferred_element_type, out_sharding
    )
