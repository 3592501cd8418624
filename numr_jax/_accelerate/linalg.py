"""Rules for JAX's primitives that factor, solve and multiply matrices."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from numr_jax._accelerate.replacement import Replacement, default_platform, require_native, volume
from numr_jax._kernel import map_items
from numr_jax._small_products import multiply
from numr_jax._solvers import apply_lu_permutation, cholesky, lu_factor, solve_triangular

# Where a kernel draws level with stock JAX inside a loop.
LEAST_FACTORED = 100  # elements
_LEAST_SUBSTITUTED = 2048  # products
_WIDE = 8  # right sides for each row
_LEAST_WIDE = 1 << 18  # elements of those; on fewer, BLAS is faster, since it works in place
_LARGEST_MULTIPLIED = 12  # side
_LEAST_MATRICES = 512  # in a batch of products
_LEAST_TERMS = 4  # in each element of a product; XLA writes shorter sums out


def replace_lu(a: Any) -> Replacement:
    require_native(a, floats=True)

    def native(a: jax.Array) -> list[jax.Array]:
        lu, pivots = lu_factor(a)
        return [lu, pivots, _permutation(pivots, a.shape[-2])]

    return Replacement(native, volume(a.shape) / LEAST_FACTORED)


def replace_pivots_to_permutation(pivots: Any, *, permutation_size: int) -> Replacement:
    return Replacement(
        lambda pivots: [_permutation(pivots, permutation_size)], volume(pivots.shape)
    )


def _permutation(pivots: jax.Array, rows: int) -> jax.Array:
    return apply_lu_permutation(jnp.arange(rows, dtype=np.int32)[:, None], pivots)[..., 0]


def replace_dot(
    a: Any, b: Any, *, dimension_numbers: Any, preferred_element_type: Any, **_: Any
) -> Replacement | None:
    """Takes small matrices, which pay once there is a batch of them."""
    (a_terms, b_terms), (a_batch, b_batch) = dimension_numbers
    rank = len(a_batch)
    sides = [
        size
        for x, batch in ((a, a_batch), (b, b_batch))
        for i, size in enumerate(x.shape)
        if i not in batch
    ]
    matrices = volume([a.shape[i] for i in a_batch])
    if not (
        a.ndim == b.ndim == rank + 2
        and len(a_terms) == 1
        and a.dtype == b.dtype in (np.float32, np.float64)
        and (preferred_element_type is None or preferred_element_type == a.dtype)
        and all(1 < volume([size]) <= _LARGEST_MULTIPLIED for size in sides)
        and a.shape[a_terms[0]] >= _LEAST_TERMS
    ):
        return None

    def native(a: jax.Array, b: jax.Array) -> list[jax.Array]:
        def is_first(terms: tuple[int], batch: tuple[int, ...]) -> bool:
            return all(axis in batch for axis in range(terms[0]))

        return multiply(
            jnp.moveaxis(a, a_batch, range(rank)),
            jnp.moveaxis(b, b_batch, range(rank)),
            transposed_a=is_first(a_terms, a_batch),
            transposed_b=not is_first(b_terms, b_batch),
        )

    return Replacement(native, matrices / _LEAST_MATRICES)


def replace_cholesky(a: Any) -> Replacement:
    require_native(a, floats=True)
    return Replacement(
        lambda a: [cholesky(a, symmetrize_input=False)], volume(a.shape) / LEAST_FACTORED
    )


def replace_triangular_solve(
    a: Any,
    b: Any,
    *,
    left_side: bool,
    lower: bool,
    transpose_a: bool,
    unit_diagonal: bool,
    **_: Any,
) -> Replacement:
    require_native(a, floats=True)
    trans = int(transpose_a == left_side)  # x a = b is a' x' = b'
    rows = volume(a.shape[-1:])

    def is_wide(more_sides: int = 1) -> bool:
        elements = volume(b.shape[a.ndim - 2 :]) * more_sides
        return default_platform() == "cpu" and elements > _WIDE * rows * rows

    # Many right sides mostly come from a vmap or a transpose, and so lie as BLAS takes them.
    by_columns = left_side and is_wide()

    def native(a: jax.Array, b: jax.Array) -> list[jax.Array]:
        solve = partial(solve_triangular, trans=trans, lower=lower, unit_diagonal=unit_diagonal)
        if b.ndim < a.ndim:
            return [map_items(solve, a.ndim - 2, a, b)]
        if by_columns:
            return [map_items(solve, a.ndim - 1, a[..., None, :, :], b.mT).mT]
        x = solve(a, b if left_side else b.mT)
        return [x if left_side else x.mT]

    def worth(more_matrices: int, more_items: int) -> float:
        matrices, elements = volume(a.shape[:-2]) * more_matrices, volume(b.shape) * more_items
        if matrices == 1 and is_wide(more_items):
            return elements / _LEAST_WIDE
        # Stock JAX calls BLAS once for each matrix, which costs a sixteenth of a call of ours.
        return elements * rows / _LEAST_SUBSTITUTED + matrices / 16

    return Replacement(native, worth(1, 1), worth)
