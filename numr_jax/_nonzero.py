"""nonzero, flatnonzero, argwhere, count_nonzero and unravel_index."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import groupby
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.export import is_symbolic_dim
from jax.typing import ArrayLike

from numr_jax._arguments import as_array, as_axis, as_size, check_index_range, default_int
from numr_jax._data_dependent import concrete, round_up_capacity, trim
from numr_jax._kernel import Core, Kernel, Results

FillValue = ArrayLike | tuple[ArrayLike, ...] | None

# Without a size, results get room for every element, which costs nothing until it is written. A
# larger array is counted first, so as not to ask for address space out of all proportion.
_LARGEST_UNCOUNTED = 1 << 24


_MOST_RESULTS = 60  # of one kernel, which has a bit of a 64-bit mask for each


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
    stacked = function == "argwhere" or len(shape) > _MOST_RESULTS
    fills = _as_fills(fill_value, len(shape))
    direct = fills.dtype == default_int()
    count, *results = _nonzero_kernel(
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


def _nonzero_results(
    a: Core, extents: Core, fills: Core, *, size: int, stacked: bool, **_: Any
) -> list[Core]:
    (rank,) = extents.shape
    shapes = [(size, rank)] if stacked else [(size,)] * rank
    return [Core(shape, extents.dtype) for shape in [(), *shapes]]


def _stock_nonzero(
    a: jax.Array, extents: jax.Array, fills: jax.Array, *, size: int, stacked: bool, **_: Any
) -> Results:
    count = jnp.count_nonzero(a).astype(extents.dtype)
    found = _stock_unravel(jnp.flatnonzero(a, size=size).astype(extents.dtype), extents)
    axes = [jnp.where(jnp.arange(size) < count, *pair) for pair in zip(found, fills, strict=True)]
    return [count, jnp.stack(axes, -1)] if stacked else [count, *axes]


# From a flat array, its shape and the fill values to the count and the coordinates.
_nonzero_kernel = Kernel(
    "nonzero", ranks=(1, 1, 1), results=_nonzero_results, reference=_stock_nonzero
)


@partial(jax.jit, static_argnames=("axis", "keepdims"))
def count_nonzero(
    a: ArrayLike, axis: int | Sequence[int] | None = None, keepdims: bool = False
) -> jax.Array:
    """Counts the nonzero elements along some axes or all, like `jax.numpy.count_nonzero`.

    >>> nx.count_nonzero(jnp.array([[0.0, jnp.nan], [-0.0, 2.0]]), axis=0).tolist()
    [0, 2]
    """
    a = as_array("a", a)
    given = range(a.ndim) if axis is None else axis if isinstance(axis, Sequence) else [axis]
    axes = sorted(as_axis(one, a.shape) for one in given)
    if len(set(axes)) < len(axes):
        raise ValueError(f"axis must not repeat an axis; got {axis} for shape {a.shape}")

    # The kernel reduces the largest run of adjacent unsharded axes; what it leaves is small.
    spec = jax.typeof(a).sharding.spec
    groups = groupby(range(a.ndim), lambda i: i in axes and not spec[i])
    runs = [list(run) for reduced, run in groups if reduced]
    sizes = [math.prod(a.shape[i] for i in run) for run in runs]
    run = runs[-1 if any(map(is_symbolic_dim, sizes)) else np.argmax(sizes)] if runs else []
    start, stop = (run[0], run[-1] + 1) if run else (a.ndim, a.ndim)
    before, length, after = a.shape[:start], math.prod(a.shape[start:stop]), a.shape[stop:]
    total = math.prod(a.shape[i] for i in axes)
    check_index_range(total + 1, default_int(), "int64 counts need jax_enable_x64")
    (counts,) = _count_kernel(
        a.reshape(*before, length, *after), trailing=len(after), dtype=default_int()
    )
    counts = jnp.expand_dims(counts.squeeze(start), range(start, stop))
    return counts.sum(axes, keepdims=keepdims)


_count_kernel = Kernel(
    "count_nonzero",
    ranks=(1,),
    results=lambda a, *, dtype, **_: [Core((1,), dtype)],
    reference=lambda a, *, trailing, dtype, **_: [
        jnp.count_nonzero(a, -1 - trailing, keepdims=True).astype(dtype)
    ],
)


def unravel_index(indices: ArrayLike, shape: Any) -> tuple[jax.Array, ...]:
    """Converts flat indices to coordinates in `shape`, like `jax.numpy.unravel_index`.

    Negative indices count from the end, and those out of range are clamped.

    >>> [axis.tolist() for axis in nx.unravel_index(jnp.array([4, -1, 99]), (2, 3))]
    [[1, 1, 1], [1, 2, 2]]
    """
    indices = as_array("indices", indices)
    extents = tuple(shape) if np.iterable(shape) else (shape,)
    if any(np.ndim(extent) for extent in extents if not isinstance(extent, int)):
        raise ValueError(f"shape must be a scalar or a sequence of scalars; got {shape}")
    integers = jnp.issubdtype(indices.dtype, jnp.integer)
    empty = any(isinstance(n, int | np.integer) and n < 1 for n in extents)
    if not integers or empty or not 0 < len(extents) <= _MOST_RESULTS:
        return jnp.unravel_index(indices, extents)  # it defines these odd cases by its arithmetic
    return _unravel_index(
        indices, tuple(jnp.asarray(n) if is_symbolic_dim(n) else n for n in extents)
    )


@jax.jit
def _unravel_index(indices: jax.Array, extents: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
    types = jax.eval_shape(jnp.unravel_index, indices, extents)
    common = jnp.result_type(*types)
    if not jnp.issubdtype(common, jnp.integer):
        return jnp.unravel_index(indices, extents)
    work = common if common.itemsize >= 4 else np.dtype(np.int32)
    # Unlike jnp.stack, a sum takes a mix of mapped and unmapped extents on an explicit mesh.
    units = zip(extents, np.eye(len(extents), dtype=work), strict=True)
    stacked = sum((jnp.asarray(n).astype(work) * unit for n, unit in units), jnp.zeros((), work))
    axes = _unravel_kernel(
        indices.astype(work),
        stacked,
        wanted=[True] * len(extents),
        weak=tuple(t.weak_type for t in types),
    )
    return tuple(
        x if x.dtype == t.dtype else x.astype(t.dtype) for x, t in zip(axes, types, strict=True)
    )


def _stock_unravel(indices: jax.Array, extents: jax.Array, **_: Any) -> tuple[jax.Array, ...]:
    return jnp.unravel_index(indices, tuple(extents))


_unravel_kernel = Kernel(
    "unravel_index",
    ranks=(0, 1),
    results=lambda indices, extents, *, weak, **_: [Core((), indices.dtype, w) for w in weak],
    reference=_stock_unravel,
)
