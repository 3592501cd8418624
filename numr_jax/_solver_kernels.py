"""The solvers' kernels and their derivatives. Right sides are matrices, and dtypes are native.

Every derivative is written with these same kernels, and reuses the factors of the primal.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy import linalg
from jax.typing import ArrayLike

from numr_jax._kernel import Core, Kernel, Results
from numr_jax._small_products import matmul

type Arrays = Sequence[jax.Array]


def constant_like(value: ArrayLike, array: jax.Array) -> jax.Array:
    """Gives `value` the dtype and rank of `array`, as strict promotion wants."""
    value = jnp.asarray(value, array.dtype)
    return jnp.expand_dims(value, range(array.ndim - value.ndim))


def _like_b(a: Core, b: Core, *_: Core, **__: Any) -> list[Core]:
    return [Core(b.shape, b.dtype)]


def _like_a(a: Core, *_: Core, **__: Any) -> list[Core]:
    return [Core(a.shape, a.dtype)]


def _residual(
    x: jax.Array, da: jax.Array | None, db: jax.Array | None, transposed: bool
) -> jax.Array:
    """From a x = b follows a dx = db - da x. This is that right side."""
    if da is None:
        return db  # type: ignore[return-value]
    change = matmul(da, x, transposed)
    return -change if db is None else db - change


def _transpose_solver(
    kernel: Kernel,
    position: int,
    cotangent: jax.Array,
    *operands: Any,
    transposed: bool,
    **params: Any,
) -> Results:
    """For a kernel that is linear in the operand at `position`."""
    given = [cotangent if i == position else operand for i, operand in enumerate(operands)]
    (result,) = kernel(*given, transposed=not transposed, **params)
    return [result if i == position else None for i in range(len(operands))]


def _differentiate_triangular(
    operands: Arrays, tangents: Results, **params: Any
) -> tuple[Results, Results]:
    (x,), (da, db) = triangular(*operands, **params), tangents
    if da is not None:
        offset = int(params["unit_diagonal"])
        da = jnp.tril(da, -offset) if params["lower"] else jnp.triu(da, offset)
    return [x], triangular(operands[0], _residual(x, da, db, params["transposed"]), **params)


triangular: Kernel = Kernel(
    "solve_triangular",
    ranks=(2, 2),
    results=_like_b,
    reference=lambda a, b, *, transposed, lower, unit_diagonal, **_: [
        lax.linalg.triangular_solve(
            a, b, left_side=True, lower=lower, transpose_a=transposed, unit_diagonal=unit_diagonal
        )
    ],
    jvp=_differentiate_triangular,
    transpose=lambda *arrays, **params: _transpose_solver(triangular, 1, *arrays, **params),
)


def checked_pivots(pivots: jax.Array, rows: int) -> jax.Array:
    """A pivot outside the matrix swaps nothing."""
    own = constant_like(jnp.arange(pivots.shape[-1]), pivots)
    return jnp.where((pivots >= 0) & (pivots < rows), pivots, own)


def _stock_permute(b: jax.Array, pivots: jax.Array, *, transposed: bool, **_: Any) -> Results:
    order = lax.linalg.lu_pivots_to_permutation(checked_pivots(pivots, len(b)), len(b))
    return [b[jnp.argsort(order) if transposed else order]]


permute_rows: Kernel = Kernel(
    "permute_rows",
    ranks=(2, 1),
    results=_like_a,
    reference=_stock_permute,
    jvp=lambda x, dx, **params: (permute_rows(*x, **params), permute_rows(dx[0], x[1], **params)),
    transpose=lambda *arrays, **params: _transpose_solver(permute_rows, 0, *arrays, **params),
)


def _unit_lower(lu: jax.Array) -> jax.Array:
    return jnp.tril(lu, -1) + constant_like(jnp.eye(lu.shape[-1]), lu)


def _differentiate_lu(operands: Arrays, tangents: Arrays, **_: Any) -> tuple[Results, Results]:
    """From P a = L U follows inv(L) P da inv(U) = inv(L) dL + dU inv(U): two disjoint triangles.

    That is for the leading square. The rest of a rectangular matrix is its L or U times the
    square's other factor.
    """
    lu, pivots = lu_factor(*operands, wanted=(True, True))
    n, (da,) = pivots.shape[-1], permute_rows(tangents[0], pivots, transposed=False)
    square = lu[..., :n, :n]

    def divide_by_l(x: jax.Array) -> jax.Array:
        return triangular(square, x, transposed=False, lower=True, unit_diagonal=True)[0]

    def divide_by_u(x: jax.Array) -> jax.Array:  # from the right
        return triangular(square, x.mT, transposed=True, lower=False, unit_diagonal=False)[0].mT

    both = divide_by_u(divide_by_l(da[..., :n, :n]))
    dl = matmul(_unit_lower(square), jnp.tril(both, -1))
    du = matmul(jnp.triu(both), jnp.triu(square))
    change = dl + du
    if lu.shape[-2] != n:
        rest = divide_by_u(da[..., n:, :n] - matmul(lu[..., n:, :n], du))
        change = jnp.concatenate([change, rest], -2)
    if lu.shape[-1] != n:
        rest = divide_by_l(da[..., :n, n:] - matmul(dl, lu[..., :n, n:]))
        change = jnp.concatenate([change, rest], -1)
    return (lu, pivots), (change, None)


lu_factor: Kernel = Kernel(
    "lu_factor",
    ranks=(2,),
    results=lambda a, **_: [*_like_a(a), Core((jax.core.min_dim(*a.shape),), np.int32)],
    reference=lambda a, **_: lax.linalg.lu(a)[:2],
    jvp=_differentiate_lu,
)


def _differentiate_lu_solve(
    operands: Arrays, tangents: Results, **params: Any
) -> tuple[Results, Results]:
    lu, _, pivots, *a = operands
    (x,), (dlu, db, _, *given) = lu_solve(*operands, **params), tangents
    da = given[0] if a else None
    if dlu is not None and not a:
        change = matmul(jnp.tril(dlu, -1), jnp.triu(lu)) + matmul(_unit_lower(lu), jnp.triu(dlu))
        (da,) = permute_rows(change, pivots, transposed=True)
    return [x], lu_solve(lu, _residual(x, da, db, params["transposed"]), pivots, *a, **params)


def _stock_lu_solve(
    lu: jax.Array, b: jax.Array, pivots: jax.Array, *_: Any, transposed: bool, **__: Any
) -> Results:
    return [linalg.lu_solve((lu, checked_pivots(pivots, len(b))), b, int(transposed))]


# Takes (lu, b, pivots), and perhaps the matrix that they factor, to carry their derivative.
lu_solve: Kernel = Kernel(
    "lu_solve",
    ranks=(2, 2, 1, 2),
    results=_like_b,
    reference=_stock_lu_solve,
    jvp=_differentiate_lu_solve,
    transpose=lambda *arrays, **params: _transpose_solver(lu_solve, 1, *arrays, **params),
)


def _differentiate_solve(
    operands: Arrays, tangents: Results, **params: Any
) -> tuple[Results, Results]:
    a, b = operands
    lu, pivots = lu_factor(lax.stop_gradient(a), wanted=(True, True))
    da, db = tangents
    return _differentiate_lu_solve(
        (lu, b, pivots, a), (None, db, None, da), transposed=False, **params
    )


def _transpose_solve(cotangent: jax.Array, a: jax.Array, b: Any, **params: Any) -> Results:
    return None, solve(a.mT, cotangent, **params)[0]


solve: Kernel = Kernel(
    "solve",
    ranks=(2, 2),
    results=_like_b,
    reference=lambda a, b, **_: [jnp.linalg.solve(a, b)],
    jvp=_differentiate_solve,
    transpose=_transpose_solve,
)


def _differentiate_inv(operands: Arrays, tangents: Arrays, **_: Any) -> tuple[Results, Results]:
    (x,) = inv(*operands)
    return [x], [-matmul(matmul(x, tangents[0]), x)]


inv: Kernel = Kernel(
    "inv",
    ranks=(2,),
    results=_like_a,
    reference=lambda a, **_: [jnp.linalg.inv(a)],
    jvp=_differentiate_inv,
)


def _differentiate_cholesky(
    operands: Arrays, tangents: Arrays, *, symmetrize: bool, **_: Any
) -> tuple[Results, Results]:
    """From a = L L' follows inv(L) da inv(L') = M + M', where M = inv(L) dL is lower triangular."""
    (l,), (da,) = cholesky(*operands, symmetrize=symmetrize), tangents
    da = (da + da.mT) / 2 if symmetrize else jnp.tril(da) + jnp.tril(da, -1).mT
    divide = partial(triangular, l, transposed=False, lower=True, unit_diagonal=False)
    (both,) = divide(divide(da)[0].mT)
    return [l], [matmul(l, (jnp.tril(both) + jnp.tril(both, -1)) / 2)]


cholesky: Kernel = Kernel(
    "cholesky",
    ranks=(2,),
    results=_like_a,
    reference=lambda a, *, symmetrize, **_: [lax.linalg.cholesky(a, symmetrize_input=symmetrize)],
    jvp=_differentiate_cholesky,
)
