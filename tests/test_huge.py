"""Arrays past 2^31 elements or bytes. They need some 50 GB, so run them with `pytest -m huge`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import numr_jax as nx
from tests.test_search_kernels import x64  # noqa: F401

pytestmark = pytest.mark.huge

LENGTH = 2**31 + 2**20 + 3


def positions():
    return jnp.arange(LENGTH, dtype=np.uint32)


def test_sort():
    """An odd multiplier permutes the integers below 2^32, and its inverse restores them."""
    factor = 2654435761
    ordered = nx.sort(jax.jit(lambda: positions() * np.uint32(factor))())

    @jax.jit
    def holds_each_once(y):
        return (y[1:] > y[:-1]).all() & (y * np.uint32(pow(factor, -1, 2**32)) < LENGTH).all()

    assert ordered.shape == (LENGTH,)
    assert holds_each_once(ordered)


def test_argsort():
    order = nx.argsort(jax.jit(lambda: (positions() < 5).astype(np.uint8))())
    assert jax.jit(lambda order: (order == (positions() + 5) % LENGTH).all())(order)


def test_nonzero():
    mask = jax.jit(lambda: positions() % 1000 == 999)()
    np.testing.assert_array_equal(nx.flatnonzero(mask), np.arange(999, LENGTH, 1000))
    assert nx.count_nonzero(~mask) == LENGTH - LENGTH // 1000


def test_det():
    """Permuted triangles, whose determinants are known."""
    count, n = 1_500_000, 20
    scales = np.linspace(1, 2, count, dtype="f4")

    @jax.jit
    def matrices(scales):
        triangle = np.tri(n, dtype="f4")[::-1]
        return triangle * jnp.where(np.arange(n)[:, None] == 7, scales[:, None, None], 1)

    np.testing.assert_allclose(nx.det(matrices(scales)), scales, rtol=1e-5)
