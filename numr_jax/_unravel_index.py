"""unravel_index."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.export import is_symbolic_dim
from jax.typing import ArrayLike

from numr_jax._arguments import as_array
from numr_jax._kernel import MOST_RESULTS, Core, Kernel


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
    if not integers or empty or not 0 < len(extents) <= MOST_RESULTS:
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
    axes = _kernel(
        indices.astype(work),
        stacked,
        wanted=[True] * len(extents),
        weak=tuple(t.weak_type for t in types),
    )
    return tuple(
        x if x.dtype == t.dtype else x.astype(t.dtype) for x, t in zip(axes, types, strict=True)
    )


def stock_unravel(indices: jax.Array, extents: jax.Array, **_: Any) -> tuple[jax.Array, ...]:
    return jnp.unravel_index(indices, tuple(extents))


_kernel = Kernel(
    "unravel_index",
    ranks=(0, 1),
    results=lambda indices, extents, *, weak, **_: [Core((), indices.dtype, w) for w in weak],
    reference=stock_unravel,
)
