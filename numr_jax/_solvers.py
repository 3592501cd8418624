"""The linear solvers' public functions: their arguments, shapes and dtypes."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.export import is_symbolic_dim
from jax.typing import ArrayLike

from numr_jax import _solver_kernels as kernels
from numr_jax._arguments import as_array, broadcasts
from numr_jax._determinant_kernels import determinant, log_determinant, signed_diagonal
from numr_jax._library import load_lapack
from numr_jax._weak_types import weak_if_all

_LARGEST_WITHOUT_LAPACK = 8192  # kLargestWithoutLapack in ffi/cpu/solve/by_matrix.cc
_TRANSPOSES = {0: 0, 1: 1, 2: 2, "N": 0, "T": 1, "C": 2}


class SlogdetResult(NamedTuple):
    sign: jax.Array
    logabsdet: jax.Array


@partial(
    jax.jit,
    static_argnames=("trans", "lower", "unit_diagonal", "overwrite_b", "debug", "check_finite"),
)
def solve_triangular(
    a: ArrayLike,
    b: ArrayLike,
    trans: int | str = 0,
    lower: bool = False,
    unit_diagonal: bool = False,
    overwrite_b: bool = False,
    debug: Any = None,
    check_finite: bool = True,
) -> jax.Array:
    """Solves `a x = b` for one triangle of `a`, like `jax.scipy.linalg.solve_triangular`.

    Args:
      a: Shape `(*batch, n, n)`. The other triangle is ignored.
      b: Shape `(n,)` or `(*batch, n, k)`. Batch axes broadcast.
      trans: 0 or "N" for `a`, 1 or "T" for its transpose, 2 or "C" for its conjugate transpose.
      lower: Whether the triangle is the lower one.
      unit_diagonal: Whether to take the diagonal as ones, whatever it holds.
      overwrite_b, debug, check_finite: Have no effect, as in JAX.

    >>> nx.solve_triangular(jnp.array([[2.0, 1.0], [0.0, 4.0]]), jnp.array([4.0, 8.0])).tolist()
    [1.0, 2.0]
    """
    restore, a, b = _promote(_as_array_or_list("a", a), _as_array_or_list("b", b))
    options: dict[str, Any] = {"lower": bool(lower), "unit_diagonal": bool(unit_diagonal)}
    a, transposed = _orient(a, trans)
    return restore(
        _solve_for(b, a, partial(kernels.triangular, a, transposed=transposed, **options))
    )


def forward_sub(l: ArrayLike, b: ArrayLike, *, unit_diagonal: bool = False) -> jax.Array:
    """`solve_triangular` for a lower triangle.

    >>> nx.forward_sub(jnp.array([[2.0, 0.0], [1.0, 4.0]]), jnp.array([2.0, 9.0])).tolist()
    [1.0, 2.0]
    """
    return solve_triangular(l, b, lower=True, unit_diagonal=unit_diagonal)


def backward_sub(u: ArrayLike, b: ArrayLike, *, unit_diagonal: bool = False) -> jax.Array:
    """`solve_triangular` for an upper triangle.

    >>> nx.backward_sub(jnp.ones((2, 2)), jnp.array([3.0, 2.0])).tolist()
    [1.0, 2.0]
    """
    return solve_triangular(u, b, lower=False, unit_diagonal=unit_diagonal)


@partial(jax.jit, static_argnames=("overwrite_a", "check_finite"))
def lu_factor(
    a: ArrayLike, overwrite_a: bool = False, check_finite: bool = True
) -> tuple[jax.Array, jax.Array]:
    """Returns the packed LU factors and the int32 row swaps, like `jax.scipy.linalg.lu_factor`.

    >>> lu, pivots = nx.lu_factor(jnp.array([[1.0, 3.0], [2.0, 4.0]]))
    >>> lu.tolist(), pivots.tolist()
    ([[2.0, 4.0], [0.5, 1.0]], [1, 1])
    """
    restore, a = _promote(_as_array_or_list("a", a))
    if a.ndim < 2:
        raise ValueError(f"a must have shape (*batch, m, n); got {a.shape}")
    lu, pivots = (
        jax.lax.linalg.lu(a)[:2]
        if jnp.iscomplexobj(a)
        else kernels.lu_factor(a, wanted=(True, True))
    )
    return restore(lu), pivots


@partial(jax.jit, static_argnames=("trans", "overwrite_b", "check_finite"))
def lu_solve(
    lu_and_piv: tuple[ArrayLike, ArrayLike],
    b: ArrayLike,
    trans: int = 0,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> jax.Array:
    """Solves `a x = b` from the results of `lu_factor(a)`, like `jax.scipy.linalg.lu_solve`.

    >>> factors = nx.lu_factor(jnp.array([[1.0, 3.0], [2.0, 4.0]]))
    >>> nx.lu_solve(factors, jnp.array([7.0, 10.0])).tolist()
    [1.0, 2.0]
    """
    if not isinstance(lu_and_piv, Sequence) or len(lu_and_piv) != 2:
        shapes = jax.tree.map(np.shape, lu_and_piv)
        raise ValueError(f"lu_and_piv must be a pair, as from lu_factor; got shapes {shapes}")
    restore, lu, b = _promote(_as_array_or_list("lu", lu_and_piv[0]), _as_array_or_list("b", b))
    lu, transposed = _orient(lu, trans)
    pivots = _as_array_or_list("pivots", lu_and_piv[1])
    if jnp.issubdtype(pivots.dtype, jnp.floating):  # JAX takes them here
        pivots = pivots.astype(np.int32)
    pivots = _as_pivots(pivots, "lu", _square("lu", lu))
    if not broadcasts(pivots.shape[:-1], b.shape[:-2]):
        raise ValueError(f"pivots of shape {pivots.shape} do not match b of shape {b.shape}")
    solver = partial(kernels.lu_solve, lu, transposed=transposed)
    return restore(_solve_for(b, lu, lambda b, **params: solver(b, pivots, **params)))


@jax.jit
def apply_lu_permutation(b: ArrayLike, pivots: ArrayLike) -> jax.Array:
    """Swaps row `i` of `b` with row `pivots[i]`, for each `i` in order.

    `b` has shape `(n,)` or `(*batch, n, k)`. A pivot outside `[0, n)` swaps nothing.

    >>> nx.apply_lu_permutation(jnp.array([10, 20, 30]), jnp.array([2, 2, 2])).tolist()
    [30, 10, 20]
    """
    b = as_array("b", b)
    if b.ndim == 0:
        raise ValueError("b must have shape (n,) or (*batch, n, k); got a scalar")
    rows = b[:, None] if b.ndim == 1 else b
    pivots = _as_pivots(pivots, "b", b.shape, fewer=True)
    # The kernel moves floats of 4 or 8 bytes: others are widened to that, or travel as its bits.
    if jnp.issubdtype(b.dtype, jnp.inexact) or b.dtype.itemsize < 4:
        wide = rows.astype(b.dtype if b.dtype.itemsize >= 4 else np.float32)
        result = kernels.permute_rows(wide, pivots, transposed=False)[0].astype(b.dtype)
    else:
        bits = rows.view(f"f{b.dtype.itemsize}")
        result = kernels.permute_rows(bits, pivots, transposed=False)[0].view(b.dtype)
    return result[..., 0] if b.ndim == 1 else result


@jax.jit
def det_from_lu(lu: ArrayLike, pivots: ArrayLike) -> jax.Array:
    """Returns the determinant from the results of `lu_factor`.

    >>> float(nx.det_from_lu(*nx.lu_factor(jnp.array([[1.0, 3.0], [2.0, 4.0]]))))
    -2.0
    """
    restore, lu = _promote(as_array("lu", lu), weak=False)
    pivots = _as_pivots(pivots, "lu", _square("lu", lu))
    if jnp.iscomplexobj(lu):
        return signed_diagonal(lu, pivots).prod(-1)
    return restore(determinant(lu, pivots))


@jax.jit
def solve(a: ArrayLike, b: ArrayLike) -> jax.Array:
    """Solves `a x = b` with partial pivoting, like `jax.numpy.linalg.solve`.

    `a` has shape `(*batch, n, n)`, and `b` has shape `(n,)` or `(*batch, n, k)`. A matrix with an
    exactly zero pivot gives infinities or NaNs.

    >>> nx.solve(jnp.array([[1.0, 3.0], [2.0, 4.0]]), jnp.array([7.0, 10.0])).tolist()
    [1.0, 2.0]
    """
    restore, a, b = _promote(as_array("a", a), as_array("b", b))
    if jnp.iscomplexobj(a):
        return restore(_solve_for(b, a, lambda b, **_: [jnp.linalg.solve(a, b)]))
    return restore(_solve_for(b, a, partial(kernels.solve, a)))


@jax.jit
def inv(a: ArrayLike) -> jax.Array:
    """Returns the inverse of each matrix, like `jax.numpy.linalg.inv`.

    >>> nx.inv(jnp.array([[1.0, 3.0], [2.0, 4.0]])).tolist()
    [[-2.0, 1.5], [1.0, -0.5]]
    """
    restore, a = _promote(as_array("a", a), weak=False)
    _square("a", a)
    return jnp.linalg.inv(a) if jnp.iscomplexobj(a) else restore(kernels.inv(a)[0])


@jax.jit
def det(a: ArrayLike) -> jax.Array:
    """Returns the determinant of each matrix, like `jax.numpy.linalg.det`.

    It pivots at every size, and the pivots' product does not overflow on the way. Its gradient is
    the cofactor matrix, at singular matrices too.

    >>> jax.grad(nx.det)(jnp.array([[1.0, 2.0], [2.0, 4.0]])).tolist()
    [[4.0, -2.0], [-2.0, 1.0]]
    """
    restore, a = _promote(as_array("a", a), weak=False)
    _square("a", a)
    if jnp.iscomplexobj(a):
        return jnp.linalg.det(a)
    return restore(determinant(a))


@partial(jax.jit, static_argnames="method")
def slogdet(a: ArrayLike, *, method: str | None = None) -> SlogdetResult:
    """Returns each determinant's sign and log magnitude, like `jax.numpy.linalg.slogdet`.

    `method` is None or "lu" for the kernel, or "qr" for stock JAX's QR factorisation.

    >>> sign, logarithm = nx.slogdet(-1e-25 * jnp.eye(3))
    >>> float(sign), round(float(logarithm))
    (-1.0, -173)
    """
    restore, a = _promote(as_array("a", a), weak=False)
    _square("a", a)
    if jnp.iscomplexobj(a):
        return SlogdetResult(*jnp.linalg.slogdet(a, method=method))
    if method not in (None, "lu"):
        return SlogdetResult(*map(restore, jnp.linalg.slogdet(a, method=method)))
    return SlogdetResult(*map(restore, log_determinant(a)))


@partial(jax.jit, static_argnames=("upper", "symmetrize_input"))
def cholesky(a: ArrayLike, *, upper: bool = False, symmetrize_input: bool = True) -> jax.Array:
    """Returns the Cholesky factor of `(a + a.T) / 2`, like `jax.numpy.linalg.cholesky`.

    The factor is a triangle of NaN where that is not positive definite. Without `symmetrize_input`,
    only the lower triangle of `a` is read.

    >>> nx.cholesky(jnp.array([[4.0, 2.0], [2.0, 10.0]])).tolist()
    [[2.0, 0.0], [1.0, 3.0]]
    """
    restore, a = _promote(as_array("a", a))
    _square("a", a)
    if jnp.iscomplexobj(a):
        return restore(jnp.linalg.cholesky(a, upper=upper, symmetrize_input=symmetrize_input))
    (l,) = kernels.cholesky(a, symmetrize=bool(symmetrize_input))
    return restore(l.mT if upper else l)


def _as_array_or_list(name: str, value: Any) -> jax.Array:
    """Like `jax.scipy.linalg`, this takes lists too."""
    return jnp.asarray(value) if isinstance(value, list | tuple) else as_array(name, value)


def _promote(*arrays: jax.Array, weak: bool = True) -> tuple[Any, ...]:
    """Returns a function that gives a result its type, and the arrays in the dtype to compute in.

    `weak` says whether JAX's counterpart keeps a weak type.
    """
    dtype = jnp.result_type(*arrays)
    if not jnp.issubdtype(dtype, jnp.inexact):
        dtype = np.dtype(np.float64 if dtype.itemsize == 8 else np.float32)
    if any(is_symbolic_dim(n) or n > _LARGEST_WITHOUT_LAPACK for n in arrays[0].shape[-1:]):
        load_lapack()

    def restore(result: jax.Array) -> jax.Array:
        return weak_if_all(result.astype(dtype), *arrays) if weak else result.astype(dtype)

    return restore, *(
        array.astype(dtype if dtype.itemsize >= 4 else np.float32) for array in arrays
    )


def _orient(a: jax.Array, trans: int | str) -> tuple[jax.Array, bool]:
    if trans not in _TRANSPOSES:
        raise ValueError(f"trans must be one of {list(_TRANSPOSES)}; got {trans!r}")
    return a.conj() if _TRANSPOSES[trans] == 2 else a, _TRANSPOSES[trans] > 0


def _square(name: str, a: jax.Array) -> tuple[int, ...]:
    if a.ndim < 2 or a.shape[-1] != a.shape[-2]:
        raise ValueError(f"{name} must have shape (*batch, n, n); got {a.shape}")
    return a.shape


def _solve_for(b: jax.Array, a: jax.Array, solver: Callable[..., Any]) -> jax.Array:
    """Checks a system's shapes. `solver` gets `b` as a matrix, and whether it was a `vector`."""
    columns = b[:, None] if b.ndim == 1 else b
    fits = a.ndim >= 2 and b.ndim >= 1 and a.shape[-2] == a.shape[-1] == columns.shape[-2]
    if not (fits and broadcasts(a.shape[:-2], columns.shape[:-2])):
        hint = "; a batch of vectors is b[..., None]" * (b.ndim == a.ndim - 1 > 1)
        raise ValueError(
            "the matrix must have shape (*batch, n, n) and b shape (n,) or (*batch, n, k), with"
            f" batch axes that broadcast; got {a.shape} and {b.shape}{hint}"
        )
    (x,) = solver(columns, vector=b.ndim == 1)
    return x[..., 0] if b.ndim == 1 else x


def _as_pivots(
    pivots: ArrayLike, name: str, shape: tuple[int, ...], fewer: bool = False
) -> jax.Array:
    pivots, rows = _as_array_or_list("pivots", pivots), shape[-2:][0]
    if not jnp.issubdtype(pivots.dtype, jnp.integer):
        raise TypeError(f"pivots must be integers; got {pivots.dtype}")
    fits = pivots.ndim > 0 and (pivots.shape[-1] == rows or (fewer and pivots.shape[-1] < rows))
    if not (fits and broadcasts(pivots.shape[:-1], shape[:-2])):
        raise ValueError(f"pivots of shape {pivots.shape} do not match {name} of shape {shape}")
    if pivots.dtype.itemsize == 8:  # narrowing could bring one into range
        pivots = kernels.checked_pivots(pivots, rows)
    return pivots.astype(np.int32)
