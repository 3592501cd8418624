"""bincount."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from numr_jax._arguments import as_array, as_integer, as_size, check_index_range, default_int
from numr_jax._data_dependent import concrete, round_up_capacity, trim
from numr_jax._kernel import Core, Kernel, Results, map_items

_LEAST_CAPACITY = 1024  # bins, when there is no `length`: this many cost next to nothing
_MOST_BINS = np.iinfo(np.int32).max


def bincount(
    x: ArrayLike,
    weights: ArrayLike | None = None,
    minlength: int = 0,
    *,
    length: int | None = None,
    out_sharding: Any = None,
) -> jax.Array:
    """Counts how often each integer occurs, or sums its weights, like `jax.numpy.bincount`.

    Args:
      x: A 1-D array of integers. Negative ones count as 0.
      weights: One per element, to sum in place of ones. Float sums are the same on every run, and
        half precision is summed in float32 at least.
      minlength: The least number of bins, when there is no `length`.
      length: The number of bins; greater integers are dropped. Required under `jit` and `vmap`.
      out_sharding: On an explicit mesh, a replicated sharding, which allows a sharded `x`.

    >>> nx.bincount(jnp.array([1, 3, 1]), weights=jnp.array([0.5, 2.0, 1.0])).tolist()
    [0.0, 1.5, 0.0, 2.0]
    """
    x = as_array("x", x)
    weights = None if weights is None else as_array("weights", weights)
    minlength = as_integer("minlength", minlength)
    if not (x.dtype == bool or jnp.issubdtype(x.dtype, jnp.integer)):
        raise TypeError(f"x must have an integer type; got {x.dtype}")
    if x.ndim != 1:
        raise ValueError(f"x must be 1-dimensional; got shape {x.shape}")
    if weights is not None and weights.shape != x.shape:
        raise ValueError(f"weights must have the shape of x, {x.shape}; got {weights.shape}")
    if weights is not None and weights.dtype == bool:
        raise TypeError("weights must be numbers; got bool")
    if out_sharding is not None:
        if any(getattr(out_sharding, "spec", out_sharding)):
            raise ValueError(f"out_sharding must be fully replicated; got {out_sharding}")
        x, weights = jax.sharding.reshard((x, weights), out_sharding)

    if length is not None:
        return _bincount(x, weights, as_size("length", length))
    ids = concrete(x, "bincount", "length")
    length = max(minlength, int(ids.max(initial=0)) + 1 if ids.size else 0)
    capacity = max(min(round_up_capacity(length, _LEAST_CAPACITY), _MOST_BINS), length)
    return trim(_bincount(x, weights, capacity), length)


@partial(jax.jit, static_argnums=2)
def _bincount(x: jax.Array, weights: jax.Array | None, length: int) -> jax.Array:
    if isinstance(length, int) and length > _MOST_BINS:
        raise ValueError(f"length must be at most {_MOST_BINS} bins; got {length}")
    if weights is None:
        check_index_range(x.size + 1, default_int(), "int64 counts need jax_enable_x64")
        return _kernel(x, length=length, dtype=default_int())[0]
    # Narrow integers wrap to the same result from a wider sum.
    wide = np.dtype(np.float32 if jnp.issubdtype(weights.dtype, jnp.floating) else np.int32)
    dtype = wide if weights.dtype.itemsize < 4 else weights.dtype
    return _kernel(x, weights.astype(dtype), length=length, dtype=dtype)[0].astype(weights.dtype)


def _bins(x: jax.Array, length: int) -> jax.Array:
    x = x if x.dtype.itemsize >= 4 else x.astype(np.int32)
    return jnp.clip(x, 0, length).astype(np.int32)


def _stock(x: jax.Array, *weights: Any, length: int, dtype: np.dtype, **_: Any) -> Results:
    return [jnp.bincount(_bins(x, length), *weights, length=length).astype(dtype)]


def _differentiate(
    operands: Sequence[jax.Array], tangents: Sequence[jax.Array], **params: Any
) -> tuple[Results, Results]:
    return _kernel(*operands, **params), _kernel(operands[0], tangents[1], **params)


def _transpose(
    cotangent: jax.Array, x: jax.Array, weights: Any, *, length: int, **_: Any
) -> Results:
    def spread(totals: jax.Array, ids: jax.Array) -> jax.Array:
        padded = jnp.pad(totals, (0, 1))  # dropped ids find a zero
        return padded.at[_bins(ids, length)].get(
            mode="promise_in_bounds", wrap_negative_indices=False
        )

    return None, map_items(spread, x.ndim - 1, cotangent, x)


_kernel: Kernel = Kernel(
    "bincount",
    ranks=(1, 1),
    results=lambda *_, length, dtype, **__: [Core((length,), dtype)],
    reference=_stock,
    jvp=_differentiate,
    transpose=_transpose,
)
