"""A convolution and its two gradients: three bilinear kernels that transpose into each other.

All three are derivatives of the one trilinear form <conv(x, w), y>. So the transpose of any of them
in an operand is the kernel that gives that operand, and derivatives of any order follow.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray

from numr_jax._arguments import is_native_float
from numr_jax._conv_geometry import Geometry, without_dilation
from numr_jax._kernel import Core, Kernel, Results, bilinear_terms, map_items, spread_to

_HIGHEST = ("highest", "float32", "f32_f32_f32", "f64_f64_f64")  # JAX's names for full precision

# The operands of the kernel that gives each array.
_OPERANDS = {"y": ("x", "w"), "x": ("y", "w"), "w": ("x", "y")}
_RANKS = {"y": (3, 4, 1), "x": (3, 4), "w": (3, 3)}
TARGETS = {"y": "conv", "x": "conv_input_gradient", "w": "conv_weight_gradient"}


class Passes:
    """The three kernels of one back end, by the array that each gives. `kind` lowers them."""

    def __init__(self, kind: type[Kernel]) -> None:
        self._kernels = {
            name: kind(
                target,
                ranks=_RANKS[name],
                results=partial(_results, name),
                reference=partial(_stock, name),
                jvp=partial(_differentiate, self, name),
                transpose=partial(_transpose, self, name),
            )
            for name, target in TARGETS.items()
        }

    def __getitem__(self, name: str) -> Kernel:
        return self._kernels[name]


def convolve(
    x: jax.Array,
    w: jax.Array,
    bias: jax.Array | None,
    geometry: Geometry,
    dtype: np.dtype,
    precision: Any,
    passes: Passes,
) -> jax.Array:
    """The forward pass. Leading axes of `x` are a batch, and `dtype` is the result's."""
    if not is_native_float(dtype):
        return map_items(
            lambda x: _stock(
                "y",
                x,
                w,
                *([] if bias is None else [bias]),
                geometry=geometry,
                dtype=dtype,
                precision=precision,
            )[0],
            x.ndim - 3,
            x,
        )
    precision = precision or jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
    levels = precision if isinstance(precision, tuple) else (precision,)
    highest = any(getattr(level, "name", str(level)).lower() in _HIGHEST for level in levels)
    biases = [] if bias is None else [bias.astype(_arithmetic_dtype(dtype))]
    precision = lax.Precision.HIGHEST if highest else precision  # lax ignores the other names
    # "winograd" allows TensorFloat-32 too. Exported programs hold that name.
    params = {"geometry": geometry, "dtype": dtype, "precision": precision, "winograd": not highest}
    return passes["y"](x, w, *biases, **params)[0]


def _arithmetic_dtype(dtype: np.dtype) -> np.dtype:
    return np.dtype(np.float32) if is_native_float(dtype) and dtype.itemsize < 4 else dtype


def _per_channel(bias: jax.Array, geometry: Geometry) -> jax.Array:
    return bias[..., None, None, :] if geometry.y_channels_last else bias[..., None, None]


def _add_bias(y: jax.Array, bias: jax.Array, geometry: Geometry) -> jax.Array:
    """XLA fuses a bias into cuDNN's call only if it is added in the convolution's own shape."""
    row = [0 if geometry.y_channels_last else 1] * geometry.is_1d
    return lax.expand_dims(y.squeeze(row) + _per_channel(bias, geometry).squeeze(row), row)


def _results(name: str, *_: Core, geometry: Geometry, dtype: np.dtype, **__: Any) -> list[Core]:
    return [Core(getattr(geometry, f"{name}_shape"), dtype)]


def _differentiate(
    passes: Passes,
    name: str,
    operands: Sequence[jax.Array],
    tangents: Sequence[jax.Array | None],
    **params: Any,
) -> tuple[Results, Results]:
    (result,) = passes[name](*operands, **params)
    terms = bilinear_terms(passes[name], operands, tangents, **params)
    # Spreading the bias before rounding makes its gradient a sum in the wider type.
    for bias in (tangent for tangent in tangents[2:] if tangent is not None):
        terms.append(spread_to(_per_channel(bias, params["geometry"]), result).astype(result.dtype))
    return [result], [sum(terms[1:], terms[0])]


def _transpose(
    passes: Passes,
    name: str,
    cotangent: jax.Array,
    *operands: Any,
    contracted: int = 0,
    **params: Any,
) -> Results:
    if contracted:  # the weights' cotangent is shared along the axes that were summed
        cotangent = jnp.expand_dims(cotangent, range(-4 - contracted, -4))
    arrays = {name: cotangent, **dict(zip(_OPERANDS[name], operands, strict=False))}
    (linear,) = (key for key in _OPERANDS[name] if isinstance(arrays[key], ShapedArray))
    given = [arrays[key] for key in _OPERANDS[linear]]
    params["dtype"] = arrays[linear].dtype
    if linear == "w":
        result = _weight_gradient(passes, *given, batch=arrays["w"].shape[:-4], **params)
    else:
        (result,) = passes[linear](*given, **params)
    return [result if key == linear else None for key in _OPERANDS[name]] + [None]


def _weight_gradient(
    passes: Passes, x: jax.Array, y: jax.Array, *, batch: tuple[int, ...], **params: Any
) -> jax.Array:
    """The kernel itself sums over each axis along which both images vary but weights are shared."""
    shared = [i for i, size in enumerate(batch) if size == 1 and x.shape[i] == y.shape[i]]
    x, y = (jnp.moveaxis(a, shared, range(len(batch) - len(shared), len(batch))) for a in (x, y))
    return jnp.expand_dims(passes["w"](x, y, contracted=len(shared), **params)[0], shared)


def _stock(
    name: str,
    *operands: jax.Array,
    geometry: Geometry,
    dtype: np.dtype,
    precision: Any,
    contracted: int = 0,
    **_: Any,
) -> Results:
    """The gradients are JAX's own transposes of its convolution."""
    if 0 in (geometry.rows.output, geometry.columns.output):  # lax refuses to crop past nothing
        return [jnp.zeros_like(operands[0], dtype, getattr(geometry, f"{name}_shape"))]
    bias = operands[2:]
    alike = operands[0].dtype == operands[1].dtype == dtype and dtype.itemsize > 1
    work = dtype if alike else _arithmetic_dtype(dtype)
    arrays = {key: x.astype(work) for key, x in zip(_OPERANDS[name], operands, strict=False)}
    if any(x.dtype.itemsize == 1 for x in operands[:2]):
        arrays = lax.optimization_barrier(arrays)  # or XLA asks cuDNN for float8, and fails
    for key in arrays.keys() - {"w"}:
        arrays[key] = lax.collapse(arrays[key], 0, contracted) if contracted else arrays[key][None]
    if name == "y":
        # A result wider than its operands would keep cuDNN from its half-precision kernels.
        y = geometry.stock(arrays["x"], arrays["w"], precision)[0]
        return [(_add_bias(y, bias[0].astype(work), geometry) if bias else y).astype(dtype)]
    if name == "x":
        linear = partial(geometry.stock, w=arrays["w"], precision=precision)
        return [_transposed(linear, (1, *geometry.x_shape), arrays["y"])[0].astype(dtype)]

    def of_weights(geometry: Geometry, x: jax.Array, dy: jax.Array) -> jax.Array:
        return _transposed(partial(geometry.stock, x, precision=precision), geometry.w_shape, dy)

    gradient = lax.platform_dependent(
        arrays["x"],
        arrays["y"],
        # In JAX's form, a dilated layer's gradients take over ten times as long as in PyTorch.
        cuda=lambda x, dy: of_weights(*without_dilation(geometry, x, dy)),
        default=partial(of_weights, geometry),
    )
    return [gradient.astype(dtype)]


def _transposed(linear: Callable[..., Any], shape: tuple[int, ...], dy: jax.Array) -> jax.Array:
    return jax.linear_transpose(linear, jnp.zeros_like(dy, shape=shape))(dy)[0]


NATIVE = Passes(Kernel)
