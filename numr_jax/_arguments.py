"""Checks of the arguments that several public functions share. All run while tracing."""

import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jax.export import is_symbolic_dim
from jax.extend.core import concrete_or_error
from jax.typing import ArrayLike, DTypeLike

NATIVE_DTYPES = frozenset(
    np.dtype(dtype)
    for dtype in (
        *(jnp.bool_, jnp.int8, jnp.int16, jnp.int32, jnp.int64),
        *(jnp.uint8, jnp.uint16, jnp.uint32, jnp.uint64),
        *(jnp.float8_e4m3fn, jnp.float8_e5m2, jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64),
    )
)


def is_native_float(dtype: np.dtype) -> bool:
    return dtype in NATIVE_DTYPES and jnp.issubdtype(dtype, jnp.floating)


def as_array(name: str, value: ArrayLike) -> jax.Array:
    """Converts what `jax.numpy` functions take. Like them, it refuses lists."""
    if isinstance(value, jax.Array):
        return value
    if not (isinstance(value, np.ndarray) or np.isscalar(value)) and not hasattr(
        value, "__jax_array__"
    ):
        raise TypeError(f"{name} must be an array or a scalar; got {type(value).__name__}")
    return jnp.asarray(value)


def as_integer(name: str, value: Any) -> Any:
    """Returns an int, or the symbolic size that stands for one during export."""
    try:
        return value if is_symbolic_dim(value) else operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer; got {value!r}") from None


def as_axis(axis: Any, shape: tuple[int, ...]) -> int:
    """Returns `axis` counted from the front."""
    axis = as_integer("axis", axis)
    if not -len(shape) <= axis < len(shape):
        raise ValueError(
            f"axis {axis} is out of bounds for an array of dimension {len(shape)} (shape {shape})"
        )
    return axis % len(shape)


def as_size(name: str, value: Any) -> Any:
    """Checks an argument that sets the length of a result."""
    if isinstance(value, Tracer):
        value = concrete_or_error(None, value, f"`{name}` sets a shape, so it must be static.")
    size = as_integer(name, value)
    if not is_symbolic_dim(size) and size < 0:
        raise ValueError(f"{name} must not be negative; got {name}={size}")
    return size


def broadcasts(a: tuple[int, ...], b: tuple[int, ...]) -> bool:
    return all(m == n or 1 in (m, n) for m, n in zip(a[::-1], b[::-1], strict=False))


def default_int() -> np.dtype:
    """int64 under `jax_enable_x64`, and otherwise int32."""
    return jax.dtypes.canonicalize_dtype(np.int64)


def check_index_range(length: int, dtype: DTypeLike, advice: str) -> None:
    """Refuses an axis whose positions `dtype` cannot all hold exactly."""
    if jnp.issubdtype(dtype, jnp.inexact):
        largest = 2 ** (jnp.finfo(dtype).nmant + 1)
    elif jnp.issubdtype(dtype, jnp.integer):
        largest = jnp.iinfo(dtype).max
    else:
        raise TypeError(f"dtype must be a numeric type that can hold indices; got {dtype}")
    if not is_symbolic_dim(length) and length - 1 > largest:
        raise ValueError(
            f"an axis of length {length} is too long for {np.dtype(dtype)} indices; {advice}"
        )
