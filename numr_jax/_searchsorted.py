"""searchsorted."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.export import is_symbolic_dim
from jax.typing import ArrayLike

from numr_jax._arguments import as_array, broadcasts, check_index_range, default_int
from numr_jax._kernel import Core, Kernel, Results

_METHODS = ("scan", "scan_unrolled", "sort", "compare_all")


@partial(jax.jit, static_argnames=("side", "method"))
def searchsorted(
    a: ArrayLike,
    v: ArrayLike,
    side: str = "left",
    sorter: ArrayLike | None = None,
    *,
    method: str = "scan",
) -> jax.Array:
    """Returns where each of `v` would be inserted in sorted `a`, like `jax.numpy.searchsorted`.

    Args:
      a: A table of shape `(n,)` in the order of `sort`, or one table per row, `(*batch, n)`.
      v: Queries: of any shape for one table, and otherwise of shape `(*batch, m)`.
      side: "left" goes before equal entries, and "right" after them.
      sorter: Indices that sort `a` along its last axis, if it is not sorted.
      method: What stock JAX uses where there is no kernel. The kernel chooses for itself.

    >>> nx.searchsorted(jnp.array([1, 3, 3, 7]), jnp.array([0, 3, 9]), side="right").tolist()
    [0, 3, 4]
    """
    a, v = as_array("a", a), as_array("v", v)
    if side not in ("left", "right"):
        raise ValueError(f"side must be 'left' or 'right'; got {side!r}")
    if method not in _METHODS:
        raise ValueError(f"method must be one of {_METHODS}; got {method!r}")
    if a.ndim != 1 and not (a.ndim == v.ndim > 0 and broadcasts(a.shape[:-1], v.shape[:-1])):
        raise ValueError(
            "a must be 1-dimensional, or have shape (*batch, n) with v of shape (*batch, m);"
            f" got a of shape {a.shape} and v of shape {v.shape}"
        )
    dtype = jnp.result_type(a, v)
    tables = [a.astype(dtype)] + ([] if sorter is None else [_as_sorter(sorter, a.shape)])
    length = tables[-1].shape[-1]
    small = is_symbolic_dim(length) or length <= np.iinfo(np.int32).max
    index_dtype = np.dtype(np.int32) if small else default_int()
    check_index_range(length + 1, index_dtype, "int64 positions need jax_enable_x64")
    if a.ndim > 1:
        tables = [table[..., None, :] for table in tables]
    return _kernel(
        tables[0],
        v.astype(dtype),
        *tables[1:],
        right=side == "right",
        method=method,
        dtype=index_dtype,
    )[0]


def _as_sorter(sorter: ArrayLike, shape: tuple[int, ...]) -> jax.Array:
    sorter = as_array("sorter", sorter)
    if not jnp.issubdtype(sorter.dtype, jnp.integer):
        raise TypeError(f"sorter must hold integers; got {sorter.dtype}")
    # As in JAX, it may pick out fewer or more entries than there are.
    picks_from_nothing = shape[-1] == 0 and sorter.shape != shape
    if sorter.ndim != len(shape) or sorter.shape[:-1] != shape[:-1] or picks_from_nothing:
        raise ValueError(f"sorter must be shaped like a, {shape}; got {sorter.shape}")
    if sorter.dtype.itemsize < 4:
        return sorter.astype(np.int32)
    if jnp.issubdtype(sorter.dtype, jnp.signedinteger):
        return sorter
    signed = np.dtype(f"i{sorter.dtype.itemsize}")
    return jnp.minimum(sorter, np.array(np.iinfo(signed).max, sorter.dtype)).astype(signed)


def _stock(
    a: jax.Array,
    v: jax.Array,
    *sorter: jax.Array,
    right: bool,
    method: str,
    dtype: np.dtype,
    **_: Any,
) -> Results:
    side = "right" if right else "left"
    return [jnp.searchsorted(a[sorter], v, side, method=method).astype(dtype)]


# Each query is an item of the batch, so queries may be sharded in any way.
_kernel = Kernel(
    "searchsorted",
    ranks=(1, 0, 1),
    results=lambda *_, dtype, **__: [Core((), dtype)],
    reference=_stock,
)
