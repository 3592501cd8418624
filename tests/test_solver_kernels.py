"""The solver kernels against SciPy and NumPy in float64, in each regime of size and batch."""

import jax
import numpy as np
import pytest
import scipy.linalg
from hypothesis import given
from hypothesis import strategies as st

import numr_jax as nx
from numr_jax._small_products import multiply
from numr_jax._solvers import _LARGEST_WITHOUT_LAPACK
from tests.data import assert_identical

pytestmark = pytest.mark.kernels

# (batch, n, right sides)
SIZES = [(19, 1, 1), (19, 2, 3), (3000, 3, 1), (19, 4, 4), (19, 7, 2), (19, 13, 1), (9, 33, 5)]
SIZES += [(1, 3, 1), (1, 21, 1), (2, 9, 700), (5, 70, 3), (1, 410, 7), (2, 200, 1)]
every_size = pytest.mark.parametrize(("batch", "n", "sides"), SIZES)
both_dtypes = pytest.mark.parametrize("dtype", [np.float32, np.float64])


@pytest.fixture(autouse=True)
def x64():
    with jax.enable_x64():
        yield


def normal(*shape, dtype=np.float64, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def wide(x):
    return np.asarray(x, np.float64)


def backward_error(a, x, b):
    """Of the worst system in the batch, in units of rounding."""
    sizes = [np.linalg.norm(wide(m), axis=(-2, -1)) for m in (wide(a) @ wide(x) - b, a, x)]
    return (sizes[0] / (sizes[1] * sizes[2])).max() / np.finfo(x.dtype).eps


def check_solve(a, b):
    assert backward_error(a, nx.solve(a, b), b) < 4
    factors = nx.lu_factor(a)
    assert backward_error(a, nx.lu_solve(factors, b), b) < 4
    assert backward_error(a.mT, nx.lu_solve(factors, b, trans=1), b) < 4


@every_size
@both_dtypes
def test_solve_and_inv(batch, n, sides, dtype):
    a, b = normal(batch, n, n, dtype=dtype), normal(batch, n, sides, dtype=dtype, seed=1)
    check_solve(a, b)
    assert backward_error(a, nx.inv(a), np.eye(n)) < 4


@every_size
@pytest.mark.parametrize("kind", ["ill-conditioned", "badly scaled"])
def test_the_backward_error_is_near_lapacks(batch, n, sides, kind):
    scales = np.logspace(-min(n, 6), 0, n) if kind == "ill-conditioned" else np.logspace(-12, 12, n)
    a = scales[:, None] * normal(batch, n, n, seed=2)
    a = (np.linalg.qr(normal(batch, n, n))[0] @ a if kind == "ill-conditioned" else a).astype("f4")
    b = a @ normal(batch, n, sides, dtype="f4")
    theirs = np.stack(
        [scipy.linalg.lu_solve(scipy.linalg.lu_factor(m), v) for m, v in zip(a, b, strict=True)]
    )
    assert backward_error(a, nx.solve(a, b), b) <= 4 * backward_error(a, theirs, b) + 1


@every_size
@both_dtypes
def test_triangular(batch, n, sides, dtype):
    full = normal(batch, n, n, dtype=dtype) / n + 2 * np.eye(n, dtype=dtype)
    b = normal(batch, n, sides, dtype=dtype)
    for trans, lower, unit in [
        (0, True, False),
        (0, False, True),
        (1, True, True),
        (1, False, False),
    ]:
        used = np.tri(n, k=-unit, dtype=bool) if lower else np.tri(n, k=-unit, dtype=bool).T
        a = np.where(used, full, np.eye(n, dtype=dtype))
        x = nx.solve_triangular(np.where(used, full, np.nan), b, trans, lower, unit)
        assert backward_error(a.mT if trans else a, x, b) < 4


@pytest.mark.parametrize(
    "shape",
    [(19, 3, 3), (19, 9, 4), (19, 6, 14), (1, 1, 5), (2, 70, 61), (1, 530, 301), (1, 290, 500)],
    ids=str,
)
def test_lu_factor_matches_lapack(shape):
    a = normal(*shape)
    lu, pivots = nx.lu_factor(a)
    for i, (expected, swaps) in enumerate(map(scipy.linalg.lu_factor, a)):
        np.testing.assert_allclose(lu[i], expected, atol=1e-10)
        np.testing.assert_array_equal(pivots[i], swaps)


@every_size
@both_dtypes
def test_determinants(batch, n, sides, dtype):
    a = (np.linalg.qr(normal(batch, n, n))[0] * np.linspace(0.7, 1.35, n)).astype(dtype)
    expected, tolerance = np.linalg.det(wide(a)), 20 * n * np.finfo(dtype).eps
    sign, logarithm = nx.slogdet(a)
    for result in (nx.det(a), nx.det_from_lu(*nx.lu_factor(a)), sign * np.exp(logarithm)):
        np.testing.assert_allclose(result, expected, rtol=tolerance)
    cofactors = expected[:, None, None] * np.linalg.inv(wide(a)).mT
    np.testing.assert_allclose(
        jax.grad(lambda a: nx.det(a).sum())(a), cofactors, atol=tolerance * abs(expected).max()
    )


@every_size
@both_dtypes
def test_cholesky(batch, n, sides, dtype):
    root = normal(batch, n, n)
    a = (root @ root.mT / n + np.eye(n) + (root - root.mT)).astype(dtype)
    a[-1, -1, -1] *= 1 if batch == 1 else -1
    l = np.asarray(nx.cholesky(a))
    good = slice(max(batch - 1, 1))
    expected = np.linalg.cholesky(wide(a + a.mT)[good] / 2)
    np.testing.assert_allclose(l[good], expected, atol=50 * np.finfo(dtype).eps)
    if batch > 1:
        np.testing.assert_array_equal(l[-1], np.where(np.tri(n), np.nan, 0))


@pytest.mark.parametrize(("batch", "n"), [(1, 4), (20, 4), (20, 11), (2, 60)])
def test_the_gradient_of_det_at_singular_matrices(batch, n):
    """Zeroing or repeating a row leaves that row's cofactors as they were."""
    a = np.linalg.qr(normal(batch, n, n))[0]
    cofactors = np.linalg.det(a)[:, None, None] * a
    for row in (0, n // 2, n - 1):
        zeroed, expected = a.copy(), np.zeros_like(a)
        zeroed[:, row], expected[:, row] = 0, cofactors[:, row]
        repeated, doubled = a.copy(), expected.copy()
        repeated[:, row], doubled[:, row - 1] = a[:, row - 1], -cofactors[:, row]
        for matrix, gradient in ((zeroed, expected), (zeroed.mT, expected.mT), (repeated, doubled)):
            np.testing.assert_allclose(
                jax.grad(lambda a: nx.det(a).sum())(matrix), gradient, atol=1e-10
            )


@pytest.mark.parametrize("n", [3, 12, 70])
@pytest.mark.parametrize("function", [nx.inv, nx.det, nx.cholesky, lambda a: nx.solve(a, a[0])])
def test_a_bad_matrix_does_not_affect_its_neighbours(function, n):
    a = normal(21, n, n, dtype="f4") + n * np.eye(n, dtype="f4")
    spoiled, bad = a.copy(), [2, 9, 20]
    spoiled[2], spoiled[9, 1, 1], spoiled[20, :, 0] = 0, np.nan, np.inf
    assert_identical(*(np.delete(function(x), bad, 0) for x in (spoiled, a)))


@given(st.integers(0, 2**32))
def test_any_size_and_broadcast(seed):
    rng = np.random.default_rng(seed)
    n, sides, *batch = (int(most ** rng.random()) for most in (90, 12, 6, 30))
    a_batch, b_batch = (np.where(rng.random(2) < 0.6, batch, 1) for _ in range(2))
    dtype = [np.float32, np.float64][seed % 2]
    check_solve(
        normal(*a_batch, n, n, dtype=dtype, seed=seed), normal(*b_batch, n, sides, dtype=dtype)
    )


@given(st.integers(0, 2**32))
def test_small_products(seed):
    rng = np.random.default_rng(seed)
    rows, terms, columns, *batch = (int(most ** rng.random()) for most in (65, 65, 65, 4, 70))
    a_batch, b_batch = (np.where(rng.random(2) < 0.7, batch, 1) for _ in range(2))
    dtype, (flip_a, flip_b) = [np.float32, np.float64][seed % 2], (rng.random(2) < 0.5).tolist()
    a, b = normal(*a_batch, rows, terms, dtype=dtype), normal(*b_batch, terms, columns, dtype=dtype)
    operands = (jax.numpy.array(x.mT if flip else x) for x, flip in ((a, flip_a), (b, flip_b)))
    (product,) = multiply(*operands, transposed_a=flip_a, transposed_b=flip_b)
    bound = 50 * np.finfo(dtype).eps * max(terms / 16, 1)
    np.testing.assert_allclose(product, wide(a) @ wide(b), atol=bound)


@pytest.mark.parametrize(("n", "sides"), [(200, 1), (200, 3)])
def test_a_large_matrix_that_a_batch_shares(n, sides):
    check_solve(normal(n, n), normal(1100, n, sides))


@both_dtypes
@pytest.mark.parametrize(("items", "sides"), [(15, 5), (16, 5), (33, 2), (50, 16), (500, 3)])
@pytest.mark.parametrize("n", [1, 6, 70])
def test_a_few_right_sides_for_each_item_that_shares_a_matrix(n, items, sides, dtype):
    check_solve(normal(2, 1, n, n, dtype=dtype), normal(2, items, n, sides, dtype=dtype, seed=1))


def test_through_lapack():
    n = _LARGEST_WITHOUT_LAPACK + 1
    a, b = normal(n, n, dtype="f4"), normal(n, 3, dtype="f4", seed=1)
    factors = nx.lu_factor(a)
    assert backward_error(a, nx.solve(a, b), b) < 20
    assert backward_error(a.T, nx.lu_solve(factors, b, trans=1), b) < 20
    a = a + a.T + 3 * n**0.5 * np.eye(n, dtype="f4")
    l = np.asarray(nx.cholesky(a))
    np.testing.assert_allclose(l @ (l.T @ b), a @ b, atol=1e-2)


@pytest.mark.parametrize(("batch", "n"), [(1, 6), (20, 6), (20, 15), (3, 90)])
@pytest.mark.parametrize("dtype", ["bool", "int32", "uint64", "float16", "float64"])
def test_any_pivots_are_safe(batch, n, dtype):
    rng = np.random.default_rng(0)
    b = (
        rng.integers(0, 2**63, (batch, n, 2)).astype(dtype)
        if "int" in dtype
        else (normal(batch, n, 2) > 0).astype(dtype)
    )
    pivots = rng.choice([*range(n), -1, n, -(2**31), 2**31 - 1, 2**32], (batch, n))
    expected = b.copy()
    for item, i in np.ndindex(batch, n):
        if 0 <= (j := pivots[item, i]) < n:
            expected[item, [i, j]] = expected[item, [j, i]]
    assert_identical(nx.apply_lu_permutation(b, pivots), expected)
    solved = nx.lu_solve((np.eye(n), pivots), expected.astype("f8"), trans=1)
    assert_identical(solved, b.astype("f8"))
