"""The sorting kernels against NumPy, bit for bit, on both sides of each change of algorithm."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import numr_jax as nx
from tests.data import DISTRIBUTIONS, DTYPES, FLOATS, as_numbers, assert_identical, bits_of, draw

pytestmark = pytest.mark.kernels


def stable_order(keys, axis, descending):
    if not descending:
        return np.argsort(keys, axis, kind="stable")
    backwards = np.argsort(np.flip(keys, axis), axis, kind="stable")
    return keys.shape[axis] - 1 - np.flip(backwards, axis)


def total_order_keys(x):
    if x.dtype not in FLOATS:
        return x
    signed = bits_of(x).view(f"i{x.dtype.itemsize}")
    return np.where(signed < 0, signed ^ np.iinfo(signed.dtype).max, signed)


def check_sort(x, axis, descending):
    order = stable_order(as_numbers(x), axis, descending)
    expected = np.take_along_axis(x, order, axis)
    with jax.enable_x64():
        assert_identical(nx.sort(x, axis, descending=descending), expected)
        indices = nx.argsort(x, axis, descending=descending, dtype=np.int32)
        assert_identical(indices, order.astype(np.int32))
        values, indices = nx.sort_with_indices(x, axis, descending=descending)
    assert_identical(values, expected)
    assert_identical(indices, order)


def check_top_k(x, k, axis, mode):
    order = stable_order(total_order_keys(x), axis, mode == "largest").take(range(k), axis)
    expected = np.take_along_axis(x, order, axis)
    with jax.enable_x64():
        values, indices = nx.top_k(x, k, axis=axis, mode=mode)
        values_alone = jax.jit(lambda x: nx.top_k(x, k, axis=axis, mode=mode)[0])(x)
    assert_identical(indices, order.astype(np.int32))
    assert_identical(values, expected)
    assert_identical(values_alone, expected)


SHAPES = [
    (2, 11, 3),  # tiny
    (137, 3, 1),  # shorter than a strip of the transposition
    (70, 16, 1),  # one network block
    (300, 45, 1),  # bitonic merges over padding, in several blocks of rows
    (23, 250, 1),
    (1, 120, 1),  # too few rows for the lanes
    (3, 1500, 1),  # cells, with truncated keys
    (2, 9000, 1),
    (1, 65535, 1),  # the longest row without buckets
    (1, 200_003, 1),  # buckets across threads
    (9, 66_000, 1),  # buckets on one thread
    (50, 9, 3),  # leading axes: scattered lanes, whole slabs, tiles, transposed tiles
    (3, 20, 29),
    (2, 33, 700),
    (2, 1100, 70),
    (1, 70_000, 3),
]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_sort(shape, dtype):
    wide = dtype.itemsize >= 4 and dtype.kind != "u"
    for seed, distribution in enumerate(DISTRIBUTIONS if wide else DISTRIBUTIONS[:4]):
        check_sort(draw(shape, dtype, distribution, seed), 1, descending=bool(seed % 2))


@pytest.mark.parametrize("dtype", ["bool", "int8", "bfloat16", "uint32", "float32", "float64"])
@pytest.mark.parametrize(
    ("shape", "k"),
    [
        ((40, 64, 1), 1),  # pruned networks
        ((40, 200, 1), 14),
        ((40, 200, 1), 40),
        ((3, 100, 20), 5),
        ((20, 1000, 1), 3),  # block maxima
        ((5, 30_001, 1), 50),
        ((1, 700_001, 1), 100),  # several spans, and parts across threads
        ((3, 5000, 1), 900),  # selection without blocks
        ((1, 300_000, 1), 50_000),
        ((3, 5000, 1), 2000),  # a whole sort
        ((1, 300_000, 1), 100_000),
        ((2, 3000, 1), 2999),
        ((1, 100_000, 1), 70_000),
        ((2, 40_000, 19), 7),  # leading axis
    ],
    ids=str,
)
def test_top_k(shape, k, dtype):
    for seed, distribution in enumerate(DISTRIBUTIONS):
        x = draw(shape, jax.numpy.dtype(dtype), distribution, seed)
        check_top_k(x, k, 1, "smallest" if seed % 3 == 2 else "largest")


@st.composite
def arrays(draw_from):
    """Arrays of shape (outer, length, inner), with sizes spread evenly over their logarithms."""
    rng = np.random.default_rng(draw_from(st.integers(0, 2**32)))
    length = int(2 ** rng.uniform(0, 18))
    inner = int(2 ** rng.uniform(0, min(9, 18 - np.log2(length)))) if rng.random() < 0.4 else 1
    outer = int(2 ** rng.uniform(0, max(18 - np.log2(length * inner), 0)))
    dtype = draw_from(st.sampled_from(DTYPES + FLOATS[-2:] * 3))
    return draw((outer, length, inner), dtype, rng.choice(DISTRIBUTIONS), rng.integers(2**32))


@given(arrays(), st.booleans())
def test_sort_of_any_shape(x, descending):
    check_sort(x, 1, descending)


@given(arrays(), st.floats(0, 1), st.sampled_from(["largest", "smallest"]))
def test_top_k_of_any_shape(x, exponent, mode):
    check_top_k(x, int(x.shape[1] ** exponent), 1, mode)


@pytest.mark.parametrize("dtype", ["int32", "float64"])
@pytest.mark.parametrize("distribution", ["cluster", "nested clusters", "sparse"])
def test_buckets_too_large_for_the_cache(distribution, dtype):
    for seed in range(3):
        check_sort(draw((1_200_000,), dtype, distribution, seed), 0, descending=seed == 1)


@pytest.mark.parametrize("dtype", ["float32", "int64"])
@pytest.mark.parametrize("distinct", [300, 5000, 12_000])
def test_repetitive_values_that_lie_far_apart(distinct, dtype):
    """The last has too many for the hash table, which finds that out only on the way."""
    values = draw((distinct,), dtype, "specials")
    x = np.random.default_rng(0).choice(values, 300_000)
    x[:1000] = x[0]
    check_sort(x, 0, descending=distinct == 300)


@pytest.mark.parametrize("dtype", [d for d in DTYPES if d.itemsize <= 2 and d.kind != "b"], ids=str)
def test_every_bit_pattern(dtype):
    patterns = np.arange(2 ** (8 * dtype.itemsize)).astype(f"u{dtype.itemsize}").view(dtype)
    x = np.random.default_rng(0).permutation(np.tile(patterns, 2))
    for rows in (1, x.size // 32):
        check_sort(x.reshape(rows, -1), 1, descending=False)
        check_top_k(x.reshape(rows, -1), x.size // rows // 3, 1, "smallest")


@pytest.mark.parametrize("dtype", ["int16", "float32"])
@pytest.mark.parametrize("last", ["descending", "normal"])
def test_short_rows_of_which_all_or_most_are_in_order(last, dtype):
    orders = ["ascending", "constant", "descending"] * 10 + ["ascending", last]
    x = np.stack([draw((600,), dtype, order, seed) for seed, order in enumerate(orders)])
    check_sort(x, 1, descending=False)
    check_top_k(x, 300, 1, "largest")
