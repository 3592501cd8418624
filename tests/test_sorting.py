"""The sorting functions' interface: arguments, edge cases, errors and departures from JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import numr_jax as nx
from tests.data import DTYPES, as_numbers, assert_identical, draw
from tests.ops import assert_same, compiled_text, stock_top_k


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_ties_fall_as_in_jax(dtype):
    with jax.enable_x64():
        x = jnp.asarray(draw((3, 70), dtype, "few values"))
        assert 'custom_call_target="numr_sort"' in compiled_text(nx.sort, x)
        for descending in (False, True):
            assert_same(*(f(x, descending=descending) for f in (nx.argsort, jnp.argsort)))
        assert_identical(nx.top_k(x, 9)[1], jax.lax.top_k(x, 9)[1])


def test_special_floats_in_sort_order():
    x = np.array([np.nan, 0.0, -np.inf, -0.0, -np.nan, 1e-45, np.inf, -1e-45, 0.0], np.float32)
    assert nx.argsort(x).tolist() == [2, 7, 1, 3, 8, 5, 6, 0, 4]
    assert nx.argsort(x, descending=True).tolist() == [0, 4, 6, 5, 1, 3, 8, 7, 2]
    assert_identical(nx.sort(x, descending=True), x[[0, 4, 6, 5, 1, 3, 8, 7, 2]])


def test_special_floats_in_total_order():
    x = np.array([0.0, -np.nan, np.inf, -0.0, np.nan, -np.inf, 0.0], np.float32)
    assert nx.top_k(x, 7)[1].tolist() == [4, 2, 0, 6, 3, 5, 1]
    assert nx.top_k(x, 7, mode="smallest")[1].tolist() == [1, 5, 3, 0, 6, 2, 4]


@pytest.mark.parametrize("shape", [(0,), (1,), (0, 3), (3, 0), (2, 0, 2), (1, 1)])
def test_empty_and_single(shape):
    x = jnp.ones(shape)
    for axis in (None, *range(len(shape))):
        assert_same(nx.sort_with_indices(x, axis), (jnp.sort(x, axis), jnp.argsort(x, axis)))
    for k in {0, min(shape[-1], 1)}:
        assert_same(nx.top_k(x, k), stock_top_k(x, k))


def test_scalars_sort_only_when_flattened():
    assert_same(nx.sort(3.0, axis=None), jnp.sort(3.0, axis=None))
    assert_same(nx.argsort(np.int8(3), axis=None), jnp.argsort(np.int8(3), axis=None))
    for function in (nx.sort, nx.argsort, lambda x: nx.top_k(x, 1)):
        with pytest.raises(ValueError, match="axis -1 is out of bounds"):
            function(3.0)


def test_weak_types_are_kept():
    x = jnp.broadcast_to(1.0, (4,))
    assert nx.sort(x).weak_type
    assert nx.top_k(x, 2)[0].weak_type
    assert not nx.argsort(x).weak_type


@pytest.mark.parametrize(
    "dtype", ["int8", "uint8", "int16", "uint32", "int64", "uint64", "float32"]
)
def test_index_dtypes(dtype):
    x = draw((2, 128), "float32")
    with jax.enable_x64():
        assert_same(nx.argsort(x, dtype=dtype), jnp.argsort(x, dtype=dtype))


@pytest.mark.parametrize("dtype", [jnp.complex64, jnp.int4, jnp.float8_e4m3fnuz])
def test_other_dtypes_use_stock_jax(dtype, on_cpu):
    x = jnp.array([3, -1, 2, -1, 0]).astype(dtype)
    assert "custom-call" not in compiled_text(nx.sort_with_indices, x)
    assert nx.argsort(x, descending=True).tolist() == [0, 2, 4, 1, 3]
    assert nx.sort(x).tolist() == [-1, -1, 0, 2, 3]


def test_unstable_and_unsorted_options_keep_the_elements():
    x = draw((40,), "float32", "few values")
    assert_identical(nx.sort(x, stable=False), np.sort(x))
    assert_identical(x[nx.argsort(x, stable=False)], np.sort(x))
    assert sorted(nx.top_k(x, 5, sorted=False)[1].tolist()) == sorted(nx.top_k(x, 5)[1].tolist())


@pytest.mark.parametrize("function", [nx.sort_with_indices, lambda x: nx.top_k(x, 7)])
@pytest.mark.parametrize(("used", "absent"), [(0, "s32[7]"), (1, "(f32[7]")])
def test_unused_results_are_not_computed(function, used, absent):
    text = compiled_text(lambda x: function(x)[used], jnp.zeros(7))
    (call,) = (line for line in text.splitlines() if "custom_call_target" in line)
    assert absent not in call.split("custom-call")[0]
    assert f"wanted = {1 << used} " in call


def test_the_gradient_follows_the_order_of_ties():
    x = jnp.array([1.0, 0.0, 1.0, 0.0])
    weights = jnp.array([1.0, 2.0, 3.0, 4.0])
    assert jax.grad(lambda x: nx.sort(x) @ weights)(x).tolist() == [3, 1, 4, 2]
    assert jax.grad(lambda x: nx.sort(x, descending=True) @ weights)(x).tolist() == [1, 3, 2, 4]
    assert jax.grad(lambda x: nx.top_k(x, 1)[0][0])(x).tolist() == [1, 0, 0, 0]


def test_the_gradient_of_half_precision():
    x = jnp.asarray(draw((3, 20), jnp.bfloat16))
    gradient = jax.grad(lambda x: nx.top_k(x, 20)[0][:, :3].sum())(x)
    assert gradient.dtype == jnp.bfloat16
    assert as_numbers(np.asarray(gradient)).sum(1).tolist() == [3, 3, 3]


X = np.zeros((2, 300), np.float32)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: nx.sort(X, 2), ValueError, r"axis 2 .* \(2, 300\)"),
        (lambda: nx.argsort(X, -3), ValueError, "axis -3"),
        (lambda: nx.sort(X, 0.5), TypeError, "axis must be an integer; got 0.5"),
        (lambda: nx.sort(X, kind="stable"), TypeError, "kind"),
        (lambda: nx.argsort(X, order="x"), TypeError, "order"),
        (lambda: nx.argsort(X, dtype="uint8"), ValueError, "length 300 is too long for uint8"),
        (lambda: nx.argsort(X, dtype=bool), TypeError, "dtype"),
        (lambda: nx.top_k(X, 301), ValueError, "between 0 and 300.* k=301"),
        (lambda: nx.top_k(X, -1), ValueError, "k=-1"),
        (lambda: nx.top_k(X, 1.5), TypeError, "k must be an integer"),
        (lambda: nx.top_k(X, 1, axis=None), TypeError, "axis"),
        (lambda: nx.top_k(X, 1, mode="biggest"), ValueError, "mode .* 'biggest'"),
        (lambda: nx.top_k(X * 1j, 1), ValueError, "complex"),
    ],
)
def test_errors_name_the_cause(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("function", [nx.argsort, nx.sort_with_indices, lambda x: nx.top_k(x, 1)])
def test_an_axis_too_long_for_int32_is_refused_while_tracing(function):
    jax.eval_shape(function, jax.ShapeDtypeStruct((2**31,), np.int8))
    with pytest.raises(ValueError, match="too long for int32"):
        jax.eval_shape(function, jax.ShapeDtypeStruct((2**31 + 1,), np.int8))
