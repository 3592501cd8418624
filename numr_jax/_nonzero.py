"""nonzero, flatnonzero and argwhere."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from numr_jax._arguments import as_array, as_size, check_index_range, default_int
from numr_jax._count_nonzero import count_nonzero
from numr_jax._data_dependent import concrete, round_up_capacity, trim
from numr_jax._kernel import MOST_RESULTS, Core, Kernel, Results
from numr_jax._unravel_index import stock_unravel

type FillValue = ArrayLike | tuple[ArrayLike, ...] | None

# Without a size, results get room for every element, which costs nothing until it is written. A
# larger array is counted first, so as not to ask for address space out of all proportion.
_LARGEST_UNCOUNTED = 1 << 24


def nonzero(
    a: ArrayLike, *, size: int | None = None, fill_value: FillValue = None
) -> tuple[jax.Array, ...]:
    """Returns the indices of the nonzero elements in row-major order, like `jax.numpy.nonzero`.

    Args:
      a: An array with at least one axis. NaNs and subnormals are nonzero; -0 is not.
      size: How many indices to return, cut short or padded. Required under `jit` and `vmap`.
      fill_value: What to pad with: a scalar, or a tuple with one per axis. The default is 0.

    >>> [axis.tolist() for axis in nx.nonzero(jnp.array([[0, 5], [7, 0]]), size=3, fill_value=-1)]
    [[0, 1, -1], [1, 0, -1]]
    """
    a = as_array("a", a)
    if a.ndim == 0:
        raise ValueError("a must have at least one axis; got a scalar. Use jnp.atleast_1d(a)")
    return _find("nonzero", a, size, fill_value)


def flatnonzero(
    a: ArrayLike, *, size: int | None = None, fill_value: FillValue = None
) -> jax.Array:
    """Returns `nonzero` of the flattened array, like `jax.numpy.flatnonzero`.

    >>> nx.flatnonzero(jnp.array([[0, 5], [7, 0]])).tolist()
    [1, 2]
    """
    return _find("flatnonzero", as_array("a", a), size, fill_value)[0]


def argwhere(a: ArrayLike, *, size: int | None = None, fill_value: FillValue = None) -> jax.Array:
    """Returns the indices from `nonzero` with one row per element, like `jax.numpy.argwhere`.

    >>> nx.argwhere(jnp.array([[0, 5], [7, 0]])).tolist()
    [[0, 1], [1, 0]]
    """
    a = as_array("a", a)
    if a.ndim == 0:
        return _find("argwhere", a[None], size, fill_value)[0][:, :0]
    return _find("argwhere", a, size, fill_value)[0]


def _find(
    function: str, a: jax.Array, size: int | None, fill_value: FillValue
) -> tuple[jax.Array, ...]:
    if size is not None:
        return _find_up_to(a, fill_value, function, as_size("size", size), pad=True)[1]
    capacity = a.size
    if capacity > _LARGEST_UNCOUNTED:
        count = int(concrete(count_nonzero(a), function, "size"))
        capacity = min(capacity, round_up_capacity(count, _LARGEST_UNCOUNTED))
    total, results = _find_up_to(a, fill_value, function, capacity, pad=False)
    count = int(concrete(total, function, "size"))
    return tuple(trim(result, count) for result in results)


@partial(jax.jit, static_argnames=("function", "size", "pad"))
def _find_up_to(
    a: jax.Array, fill_value: FillValue, function: str, size: int, pad: bool
) -> tuple[Any, tuple[jax.Array, ...]]:
    """Returns the number of nonzero elements, unless it pads, and the results of `function`."""
    check_index_range(a.size + 1, default_int(), "int64 indices need jax_enable_x64")
    shape = (a.size,) if function == "flatnonzero" else a.shape
    stacked = function == "argwhere" or len(shape) > MOST_RESULTS
    fills = _as_fills(fill_value, len(shape))
    direct = fills.dtype == default_int()
    count, *results = _kernel(
        a.ravel(),
        jnp.array(shape, default_int()),
        fills if direct else jnp.full(len(shape), -1, default_int()),
        wanted=[not pad] + [True] * (1 if stacked else len(shape)),
        size=size,
        pad=pad,
        stacked=stacked,
    )
    if not direct:  # as in JAX, such a fill value promotes the indices
        pairs = zip(results, [fills] if stacked else fills, strict=True)
        results = [jnp.where(found < 0, fill, found.astype(fills.dtype)) for found, fill in pairs]
    return count, tuple(results[0].T if stacked and function != "argwhere" else results)


def _as_fills(fill_value: FillValue, rank: int) -> jax.Array:
    given = fill_value if isinstance(fill_value, tuple) else (fill_value,) * rank
    fills = [as_array("fill_value", 0 if fill is None else fill) for fill in given]
    if len(fills) != rank or any(fill.ndim for fill in fills):
        raise ValueError(
            f"fill_value must be a scalar or a tuple of {rank} scalars;"
            f" got shapes {[fill.shape for fill in fills]}"
        )
    dtype = jnp.result_type(default_int(), *fills)
    return jnp.stack([fill.astype(dtype) for fill in fills])


def _results(
    a: Core, extents: Core, fills: Core, *, size: int, stacked: bool, **_: Any
) -> list[Core]:
    (rank,) = extents.shape
    shapes = [(size, rank)] if stacked else [(size,)] * rank
    return [Core(shape, extents.dtype) for shape in [(), *shapes]]


def _stock(
    a: jax.Array, extents: jax.Array, fills: jax.Array, *, size: int, stacked: bool, **_: Any
) -> Results:
    count = jnp.count_nonzero(a).astype(extents.dtype)
    found = stock_unravel(jnp.flatnonzero(a, size=size).astype(extents.dtype), extents)
    axes = [jnp.where(jnp.arange(size) < count, *pair) for pair in zip(found, fills, strict=True)]
    return [count, jnp.stack(axes, -1)] if stacked else [count, *axes]


# From a flat array, its shape and the fill values to the count and the coordinates.
_kernel = Kernel("nonzero", ranks=(1, 1, 1), results=_results, reference=_stock)
