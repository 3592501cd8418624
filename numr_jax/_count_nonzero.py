"""count_nonzero."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import groupby

import jax
import jax.numpy as jnp
import numpy as np
from jax.export import is_symbolic_dim
from jax.typing import ArrayLike

from numr_jax._arguments import as_array, as_axis, check_index_range, default_int
from numr_jax._kernel import Core, Kernel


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
    (counts,) = _kernel(
        a.reshape(*before, length, *after), trailing=len(after), dtype=default_int()
    )
    counts = jnp.expand_dims(counts.squeeze(start), range(start, stop))
    return counts.sum(axes, keepdims=keepdims)


_kernel = Kernel(
    "count_nonzero",
    ranks=(1,),
    results=lambda a, *, dtype, **_: [Core((1,), dtype)],
    reference=lambda a, *, trailing, dtype, **_: [
        jnp.count_nonzero(a, -1 - trailing, keepdims=True).astype(dtype)
    ],
)
