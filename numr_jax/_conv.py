"""conv1d, conv2d and depthwise_conv2d."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from numr_jax._arguments import as_array, as_integer
from numr_jax._conv_arguments import Padding, PerAxis, check_axes, hashable, per_axis, with_padding
from numr_jax._conv_geometry import Axis, Geometry
from numr_jax._conv_kernels import NATIVE, Passes, convolve
from numr_jax._weak_types import weak_if_all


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


def conv_on(
    passes: Passes, rank: int, x: Any, w: Any, bias: Any, options: tuple, channels_last: bool
) -> jax.Array:
    """On any back end. `options` are the stride, padding, dilation and groups (None: depthwise)."""
    return _conv(x, w, bias, rank, *hashable(options), channels_last, passes)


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

    steps = per_axis("stride", stride, rank, shapes), per_axis("dilation", dilation, rank, shapes)
    axes = with_padding(
        [Axis(*values) for values in zip(lengths, taps, *steps, strict=True)], padding, shapes
    )
    check_axes(axes, shapes)
    layouts = [bool(channels_last)] * 3
    geometry = Geometry(groups, channels, filters, *layouts, *[Axis(1, 1), *axes][-2:])  # type: ignore[call-arg, arg-type]
    given = [array for array in (x, w, bias) if array is not None]
    dtype = jnp.result_type(*given)
    x = x.astype(dtype).reshape(*x.shape[: -rank - 1], *geometry.x_shape)
    w = w.astype(dtype).reshape(geometry.w_shape)
    y = convolve(x, w, None if bias is None else bias.astype(dtype), geometry, dtype, None, passes)
    return weak_if_all(y if rank == 2 else y.squeeze(-3 if channels_last else -2), *given)
