"""Results whose length depends on the data, outside of jit.

The kernel runs at a capacity that does not depend on the data, or takes only a few values, and its
results are then cut to length. So a new length compiles nothing.
"""

from typing import Any

import jax
import numpy as np
from jax.core import Tracer
from jax.extend.core import concrete_or_error

_MOST_BYTES_THROUGH_HOST = 1 << 20  # from a GPU and back, in about the time of the call itself


def concrete(value: Any, function: str, argument: str) -> np.ndarray:
    """Returns the value or, where it is traced, raises an error that asks for `argument`."""
    advice = f"Under jit and vmap, numr_jax.{function} needs a static `{argument}` argument."
    return np.asarray(concrete_or_error(None, value, advice))


def round_up_capacity(length: int, least: int) -> int:
    return max(least, 1 << (length - 1).bit_length())


def trim(array: Any, length: int) -> jax.Array:
    """Returns `array[:length]`. Slicing in JAX would compile a program for each length."""
    if length == len(array):
        return array
    if isinstance(array, Tracer) or array.weak_type or len(array.devices()) > 1:
        return array[:length]
    if next(iter(array.devices())).platform != "cpu" and array.nbytes > _MOST_BYTES_THROUGH_HOST:
        return array[:length]
    part = np.asarray(array)[:length]
    if 2 * length < len(array):
        part = part.copy()  # a view would keep the whole buffer alive
    return jax.device_put(part, array.sharding if array.committed else None)
