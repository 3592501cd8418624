"""Products of many small matrices, as in the solvers' derivatives and the programs around them.

XLA's CPU code calls a library for each matrix, which can take longer than all else in a program.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import ShapedArray

from numr_jax._kernel import Core, Kernel, Results, bilinear_terms

# The kernel needs either matrices that fit the L1 cache by the vector, or rows that fill vectors.
_TINY_SIDE = 16
_LARGEST_SIDE = 64  # beyond which XLA's library repays its set-up


def matmul(
    a: jax.Array, b: jax.Array, transposed_a: bool = False, transposed_b: bool = False
) -> jax.Array:
    """For real or complex matrices of any size."""
    small = _sides_within(0, _TINY_SIDE, a, b) or _sides_within(_TINY_SIDE, _LARGEST_SIDE, a, b)
    # XLA does well with a vector, and with a shared operand, which makes it one large product.
    if small and b.shape[-1 - transposed_b] > 1 and a.shape[:-2] == b.shape[:-2]:
        return multiply(a, b, transposed_a=transposed_a, transposed_b=transposed_b)[0]
    return jnp.matmul(_orient(a, transposed_a), _orient(b, transposed_b), precision="highest")


def _sides_within(least: int, most: int, *matrices: jax.Array) -> bool:
    return all(isinstance(n, int) and least <= n <= most for x in matrices for n in x.shape[-2:])


def _orient(matrix: jax.Array, transposed: bool) -> jax.Array:
    return matrix.mT if transposed else matrix


def _results(a: Core, b: Core, *, transposed_a: bool, transposed_b: bool, **_: Any) -> list[Core]:
    return [Core((a.shape[transposed_a], b.shape[not transposed_b]), a.dtype)]


def _stock(
    a: jax.Array, b: jax.Array, *, transposed_a: bool, transposed_b: bool, **_: Any
) -> Results:
    a, b = _orient(a, transposed_a), _orient(b, transposed_b)
    if _sides_within(0, _TINY_SIDE, a, b):
        return [(a[:, :, None] * b[None]).sum(1)]  # XLA fuses this, which beats cuBLAS
    return [jnp.matmul(a, b, precision="highest")]


def _differentiate(
    operands: Sequence[jax.Array], tangents: Results, **params: Any
) -> tuple[Results, Results]:
    terms = bilinear_terms(multiply, operands, tangents, **params)
    return multiply(*operands, **params), [sum(terms[1:], terms[0])]


def _transpose(
    cotangent: jax.Array, a: Any, b: Any, *, transposed_a: bool, transposed_b: bool, **_: Any
) -> Results:
    """With c = op(a) op(b), op(a) gets c op(b)' and op(b) gets op(a)' c."""
    if isinstance(a, ShapedArray):
        return _product((cotangent, False), (b, not transposed_b), transposed_a), None
    return None, _product((a, not transposed_a), (cotangent, False), transposed_b)


def _product(a: tuple[jax.Array, bool], b: tuple[jax.Array, bool], transposed: bool) -> jax.Array:
    if transposed:
        a, b = (b[0], not b[1]), (a[0], not a[1])
    return multiply(a[0], b[0], transposed_a=a[1], transposed_b=b[1])[0]


multiply: Kernel = Kernel(
    "small_products",
    ranks=(2, 2),
    results=_results,
    reference=_stock,
    jvp=_differentiate,
    transpose=_transpose,
)
