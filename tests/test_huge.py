"""Arrays past 2^31 elements. Those that run need 20 GB, so ask for them with `pytest -m huge`."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import numr_jax as nx
from tests.test_search_kernels import x64  # noqa: F401

LENGTH = 2**31 + 2**20 + 3


@pytest.mark.parametrize(
    "function",
    [
        nx.argsort,
        nx.sort_with_indices,
        partial(nx.top_k, k=1),
        partial(nx.searchsorted, v=0),
        partial(nx.unique, return_counts=True, size=1),
        nx.count_unique,
        nx.count_nonzero,
        partial(nx.nonzero, size=1),
        partial(nx.flatnonzero, size=1),
        partial(nx.argwhere, size=1),
        partial(nx.bincount, length=1),
    ],
)
def test_int32_indices_are_refused_while_tracing(function):
    with jax.enable_x64(False), pytest.raises(ValueError, match="too long for int32"):
        jax.eval_shape(function, jax.ShapeDtypeStruct((LENGTH,), np.int8))


def positions():
    return jnp.arange(LENGTH, dtype=np.uint32)


def array_of(formula, dtype):
    return jax.jit(lambda: formula(positions()).astype(dtype))()


def follows(array, formula):
    """Compares a piece at a time, so as not to need a second such array."""
    array = np.asarray(array).ravel()
    pieces = (np.arange(at, min(at + 2**22, len(array))) for at in range(0, len(array), 2**22))
    return all((array[i[0] : i[-1] + 1] == formula(i)).all() for i in pieces)


@pytest.mark.huge
def test_sort():
    """An odd multiplier permutes the integers below 2^32, and its inverse restores them."""
    factor = 2654435761
    y = np.asarray(nx.sort(array_of(lambda i: i * np.uint32(factor), np.uint32)))
    assert y.shape == (LENGTH,)
    assert (y[1:] > y[:-1]).all()
    assert (y * np.uint32(pow(factor, -1, 2**32))).max() < LENGTH


@pytest.mark.huge
def test_argsort():
    order = nx.argsort(array_of(lambda i: i < 5, np.uint8))
    assert follows(order, lambda i: (i + 5) % LENGTH)


@pytest.mark.huge
@pytest.mark.parametrize("k", [9, 2**25 + 1])
def test_top_k_of_the_longest_row(k):
    row = array_of(lambda i: i >= np.uint32(2**31 - 5), np.uint8)[: 2**31]
    values, indices = nx.top_k(row, k)
    assert follows(values, lambda i: i < 5) and follows(indices, lambda i: (i - 5) % 2**31)


@pytest.mark.huge
def test_many_rows():
    rows = array_of(lambda i: i % 251, np.uint8)[: LENGTH // 251 * 251].reshape(-1, 251)
    assert follows(nx.sort(rows, descending=True), lambda i: 250 - i % 251)
    values, indices = nx.top_k(rows, 2)
    assert follows(values, lambda i: 250 - i % 2) and follows(indices, lambda i: 250 - i % 2)
    assert follows(nx.count_nonzero(rows, 0), lambda i: (i > 0) * len(rows))


@pytest.mark.huge
def test_searchsorted():
    x = array_of(lambda i: i >> 24, np.uint8)
    queries = np.uint8([0, 1, 128, 129])
    assert nx.searchsorted(x, queries).tolist() == [0, 2**24, 2**31, LENGTH]
    assert follows(nx.searchsorted(np.arange(200, dtype="u1"), x), lambda i: i >> 24)


@pytest.mark.huge
def test_unique_and_bincount():
    x = array_of(lambda i: i >= LENGTH - 7, np.uint8)
    results = nx.unique(x, return_index=True, return_counts=True, size=2)
    assert np.array(results).tolist() == [[0, 1], [0, LENGTH - 7], [LENGTH - 7, 7]]
    assert nx.bincount(x, length=2).tolist() == [LENGTH - 7, 7]


@pytest.mark.huge
def test_nonzero_and_where():
    mask = array_of(lambda i: i % 1000 == 999, bool)
    np.testing.assert_array_equal(nx.flatnonzero(mask), np.arange(999, LENGTH, 1000))
    assert nx.count_nonzero(~mask) == LENGTH - LENGTH // 1000
    assert follows(nx.where(mask, np.int8(3), np.int8(1)), lambda i: 1 + 2 * (i % 1000 == 999))


@pytest.mark.huge
def test_conv_of_many_signals():
    x = array_of(lambda i: i % 101, jnp.bfloat16)[: LENGTH // 1010 * 1010].reshape(-1, 1, 1010)
    y = nx.conv1d(x, jnp.array([[[1, 1]]], x.dtype), padding="causal")
    assert follows(y, lambda i: i % 101 + (i - 1) % 101 * (i % 1010 > 0))


@pytest.mark.huge
def test_conv_of_one_signal(on_cpu):
    x = array_of(lambda i: i % 101, jnp.bfloat16)[None]
    y = nx.conv1d(x, jnp.array([[[1, 1]]], x.dtype))
    assert y.shape == (1, LENGTH - 1)
    assert follows(y, lambda i: i % 101 + (i + 1) % 101)


@pytest.mark.huge
@pytest.mark.parametrize(("count", "n"), [(1_500_000, 20), (2**25 + 9, 8)])
def test_det(count, n):
    """Permuted triangles, whose determinants are known."""
    scales = np.linspace(1, 2, count, dtype="f4")

    @jax.jit
    def matrices(scales):
        triangle = np.tri(n, dtype="f4")[::-1]
        return triangle * jnp.where(np.arange(n)[:, None] == 7, scales[:, None, None], 1)

    np.testing.assert_allclose(nx.det(matrices(scales)), scales, rtol=1e-5)
