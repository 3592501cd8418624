"""The solvers' interface: required values, dtypes, edge cases and errors."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import linalg

import numr_jax as nx
from tests.data import draw
from tests.ops import assert_same, compiled_text

A = draw((4, 4), "float32") + 4 * np.eye(4, dtype="f4")


def test_determinants_that_need_pivoting_or_scaling():
    close = jnp.where(jnp.eye(3), 41932.215, 41927.867)
    assert nx.det(close) == pytest.approx(2.378e6, rel=1e-3)
    assert nx.det(jnp.diag(jnp.array([1e30, 1e30, 1e-30, 1e-30]))) == pytest.approx(1)
    assert nx.slogdet(1e-25 * jnp.eye(4)).logabsdet == pytest.approx(4 * np.log(1e-25))
    assert nx.det(1e20 * jnp.eye(9)) == np.inf


def test_singular_and_tiny_matrices():
    assert (
        jax.grad(nx.det)(jnp.diag(jnp.array([0.0, 1, 1, 1]))).tolist()
        == np.diag([1, 0, 0, 0]).tolist()
    )
    lu, pivots = nx.lu_factor(jnp.array([[0.0, 1], [0, 0]]))
    assert (lu.tolist(), pivots.tolist()) == ([[0, 1], [0, 0]], [0, 1])
    assert (nx.det(lu), *nx.slogdet(lu)) == (0, 0, -np.inf)
    assert not jnp.isfinite(nx.solve(lu, jnp.ones(2))).any()
    np.testing.assert_allclose(nx.solve(1e-20 * jnp.eye(2), jnp.ones(2)), 1e20)


def minor(a, rows, columns):
    """The derivative of the determinant in the elements (rows[i], columns[i]), in float64."""
    a = np.array(a, np.float64)
    a[rows] = np.eye(len(a))[columns]
    return np.linalg.det(a) * (len(set(rows)) == len(rows))


def exact_derivative(a, order):
    derivative = np.zeros(a.shape * order)
    for at in np.ndindex(derivative.shape):
        derivative[at] = minor(a, list(at[::2]), list(at[1::2]))
    return derivative


def of_rank(n, rank):
    return np.rint(2 * draw((n, rank), "f4")) @ np.rint(draw((rank, n), "f4", seed=1)) / 2


@pytest.mark.parametrize("n", [2, 3, 4, 6])
def test_the_hessian_of_det_at_any_rank(n):
    a = np.stack([*(of_rank(n, rank) for rank in range(n + 1)), np.eye(n, k=1, dtype="f4")])
    for matrix, hessian in zip(a, jax.jit(jax.vmap(jax.hessian(nx.det)))(a), strict=True):
        scale = np.prod(np.linalg.svd(matrix)[1][:-2].clip(1))
        np.testing.assert_allclose(hessian, exact_derivative(matrix, 2), atol=1e-4 * scale)


def test_the_hessian_of_det_is_right_in_each_element_whatever_the_scales():
    hessian, scales = jax.jit(jax.hessian(nx.det)), np.array([1e-4, 1, 1e4, 1, 1e6], "f4")
    a = draw((5, 5), "f4") + 4 * np.eye(5, dtype="f4")
    for rows, columns in [(scales, scales**0), (scales**0, scales), (1e9 * scales**0, scales**0)]:
        each = np.outer(rows, columns).astype("f8")
        units = np.prod(np.diag(each)) / np.multiply.outer(each, each)
        actual = hessian(a * each.astype("f4")) / units
        np.testing.assert_allclose(actual, exact_derivative(a, 2), atol=1e-3)


def test_the_third_derivative_of_det():
    diagonals = [[1e4, 1, 1, 1, 1], [0, 1, 1, 1, 1], [0, 0, 0, 1, 1], [0, 0, 0, 0, 0]]
    a = np.stack([*map(np.diag, diagonals), of_rank(5, 3)]).astype("f4")
    third = jax.jit(jax.vmap(jax.jacfwd(lambda a: jax.hessian(nx.det)(a)[0, 0])))
    for matrix, actual in zip(a, third(a), strict=True):
        expected = np.zeros(actual.shape)
        for i, j, k, m in np.ndindex(actual.shape):
            expected[i, j, k, m] = minor(matrix, [0, i, k], [0, j, m])
        np.testing.assert_allclose(actual, expected, atol=1e-4 * max(abs(expected).max(), 1))


def test_derivatives_take_memory_in_proportion_to_the_matrix(on_cpu):
    def product(a):
        return jax.jvp(jax.grad(nx.det), [a], [a])[1]

    tall = jax.grad(lambda a: nx.lu_factor(a)[0].sum())
    for function, shape in [(product, (300, 300)), (tall, (3000, 4))]:
        compiled = jax.jit(function).lower(jax.ShapeDtypeStruct(shape, "f4")).compile()
        assert compiled.memory_analysis().temp_size_in_bytes < 20 * 4 * np.prod(shape)


@pytest.mark.parametrize("batch", [1, 20])
def test_cofactors_at_the_edge_of_the_range(batch):
    gradient = jax.jit(jax.grad(lambda a: nx.det(a).sum()))
    for a, expected in [
        (np.diag([1e30, 1e30, 0]), np.diag([0, 0, np.inf])),
        (np.diag([1e38, 1, 1]), np.diag([1, 1e38, 1e38])),
        (np.diag([1e30] + [1] * 32), np.diag([1] + [1e30] * 32)),
        ([[1e19, 1, 0], [1, 1e19, 0], [0, 0, 1]], [[1e19, -1, 0], [-1, 1e19, 0], [0, 0, 1e38]]),
    ]:
        np.testing.assert_allclose(gradient(np.float32([a] * batch))[-1], expected, rtol=1e-5)


def test_a_quotient_that_overflows_is_infinite():
    assert nx.solve_triangular(np.float32([[0.5]]), np.float32([3e38])).tolist() == [np.inf]
    assert nx.solve(np.float32([[1e-30]]), np.float32([-1e30])).tolist() == [-np.inf]


def test_the_gradient_of_det_from_lu_does_not_overflow_on_the_way():
    diagonal = np.float32([1e30, 1e30, 1e-30, 1e-30])
    gradient = jax.jit(jax.grad(nx.det_from_lu))(np.diag(diagonal), np.arange(4))
    np.testing.assert_allclose(gradient, np.diag(1 / diagonal), rtol=1e-5)


@pytest.mark.parametrize("shape", [(5, 3), (3, 5)])
def test_the_derivative_of_a_rectangular_lu(shape):
    a, da = draw(shape, "f4"), draw(shape, "f4", seed=1)
    ours, stock = (
        jax.jit(lambda a, da, m=m: jax.jvp(lambda a: m.lu_factor(a)[0], [a], [da]))(a, da)
        for m in (nx, linalg)
    )
    assert_same(ours, stock, 1e-4)


def test_empty_matrices():
    empty = jnp.zeros((2, 0, 0))
    assert nx.det(empty).tolist() == nx.det_from_lu(*nx.lu_factor(empty)).tolist() == [1, 1]
    assert [x.tolist() for x in nx.slogdet(empty)] == [[1, 1], [0, 0]]
    assert jax.value_and_grad(nx.det)(empty[0])[0] == 1
    assert nx.inv(empty).shape == nx.cholesky(empty).shape == (2, 0, 0)
    assert nx.solve(empty, jnp.zeros((0, 3))).shape == (2, 0, 3)
    assert nx.forward_sub(A, jnp.zeros((4, 0))).shape == (4, 0)
    assert [x.shape for x in nx.lu_factor(jnp.zeros((3, 0)))] == [(3, 0), (0,)]


CALLS = {
    "solve": lambda m, s, a: m.solve(a, a[0]),
    "solve, broadcast": lambda m, s, a: (
        m.solve(jnp.stack([a, 2 * a]), a[0]),
        m.solve(a, a[None, :, :2]),
    ),
    "inv and det": lambda m, s, a: (
        m.inv(a),
        m.det(a / 4),
        *m.slogdet(a),
        *m.slogdet(a.real, method="qr"),
    ),
    "cholesky": lambda m, s, a: (m.cholesky(a), m.cholesky(a, upper=True, symmetrize_input=False)),
    "triangular": lambda m, s, a: [
        s.solve_triangular(a, a[0], t, check_finite=False) for t in "NTC"
    ],
    "lu": lambda m, s, a: [s.lu_solve(s.lu_factor(a), a, trans) for trans in range(3)],
}


@pytest.mark.parametrize("dtype", ["int32", "float32", "complex64"])
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_as_in_jax(call, dtype):
    a = jnp.asarray(A + 0.25j * A.T * (1 - np.eye(4)) if dtype == "complex64" else A, dtype)
    ours, stock = (
        jax.tree.leaves(call(*modules, a)) for modules in ((nx, nx), (jnp.linalg, linalg))
    )
    for actual, expected in zip(ours, stock, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5, strict=True)


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_weak_types_are_kept_where_jax_keeps_them(call):
    def weak_types(*modules):
        results = jax.eval_shape(lambda: call(*modules, jnp.full((4, 4), 1.0)))
        return [result.weak_type for result in jax.tree.leaves(results)]

    assert weak_types(nx, nx) == weak_types(jnp.linalg, linalg)


def test_lu_solve_takes_lists_and_float_pivots():
    assert nx.lu_solve(([[1.0, 0], [0, 2]], np.ones(2)), [4.0, 3]).tolist() == [3, 2]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("function", [nx.inv, nx.det, nx.cholesky, lambda a: nx.solve(a, a[0])])
def test_half_precision_rounds_once(function, dtype):
    a = jnp.asarray(A, dtype)
    np.testing.assert_array_equal(function(a), function(a.astype("f4")).astype(dtype), strict=True)


@pytest.mark.parametrize("function", [nx.det, lambda a: nx.slogdet(a)[1]])
def test_a_determinant_and_its_gradient_factor_once(function):
    assert compiled_text(jax.value_and_grad(function), A).count("custom_call_target") == 1


def test_the_gradient_of_solve_factors_once():
    gradient = jax.grad(lambda a, b: (jax.vmap(nx.solve, (None, 0))(a, b) ** 2).sum(), (0, 1))
    text = compiled_text(gradient, A, np.ones((9, 4), "f4"))
    (factoring,) = (line for line in text.splitlines() if 'target="numr_lu_factor"' in line)
    assert "f32[9," not in factoring
    assert 'target="numr_solve"' not in text


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: nx.solve(A[:3], A), ValueError, r"\(3, 4\) and \(4, 4\)"),
        (lambda: nx.solve(A, A[0, :3]), ValueError, r"\(4, 4\) and \(3,\)"),
        (lambda: nx.forward_sub(np.ones((2, 4, 4)), np.ones((3, 4, 1))), ValueError, "broadcast"),
        (lambda: nx.backward_sub(A, 1.0), ValueError, r"\(4, 4\) and \(\)"),
        (lambda: nx.solve_triangular(A, A, "X"), ValueError, "trans"),
        (lambda: nx.lu_factor(A[0]), ValueError, r"\(4,\)"),
        (lambda: nx.lu_solve((A, np.zeros(3, int)), A), ValueError, r"pivots of shape \(3,\)"),
        (lambda: nx.lu_solve(A, A), ValueError, "lu_and_piv must be a pair"),
        (lambda: nx.lu_solve((A, np.zeros((3, 4), int)), [A, A]), ValueError, r"b of shape \(2, 4"),
        (
            lambda: nx.forward_sub(np.ones((3, 4, 4)), np.ones((3, 4))),
            ValueError,
            r"b\[\.\.\., None",
        ),
        (lambda: nx.solve_triangular(None, A), TypeError, "a must be an array"),
        (lambda: nx.apply_lu_permutation(A[0], np.zeros(5, int)), ValueError, r"b of shape \(4,\)"),
        (lambda: nx.det_from_lu(A, np.zeros(4)), TypeError, "pivots must be integers"),
        (lambda: nx.apply_lu_permutation(A, np.zeros(5, int)), ValueError, r"\(5,\) .* \(4, 4\)"),
        *(
            (lambda f=f: f(A[:3]), ValueError, r"\(3, 4\)")
            for f in (nx.inv, nx.det, nx.slogdet, nx.cholesky)
        ),
    ],
)
def test_errors_name_the_cause(call, error, message):
    with pytest.raises(error, match=message):
        call()
