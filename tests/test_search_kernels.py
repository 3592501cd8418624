"""The searching kernels against NumPy, on both sides of each change of algorithm."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import numr_jax as nx
from tests.data import DISTRIBUTIONS, DTYPES, FLOATS, INTEGERS, as_numbers, assert_identical, draw

pytestmark = pytest.mark.kernels

SOME_DTYPES = [
    np.dtype(d) for d in ("bool", "int8", "float16", "uint32", "float32", "int64", "float64")
]
seeds = st.integers(0, 2**32)


@pytest.fixture(autouse=True)
def x64():
    with jax.enable_x64():
        yield


def check_searchsorted(length, count, dtype, distribution, seed):
    table = draw((length,), dtype, distribution, seed)
    rng = np.random.default_rng(seed)
    pool = [table, *(draw((count,), dtype, kind, seed + 1) for kind in ("normal", "specials"))]
    queries = rng.choice(np.concatenate(pool), count)
    order = np.argsort(as_numbers(table), kind="stable")
    for side in ("left", "right"):
        expected = np.searchsorted(as_numbers(table[order]), as_numbers(queries), side)
        assert_identical(nx.searchsorted(table[order], queries, side), expected.astype(np.int32))
    assert_identical(nx.searchsorted(table, queries, side, order), expected.astype(np.int32))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("length", "count"),
    [(0, 5), (1, 1), (13, 1003), (300, 5000), (5000, 3), (150_000, 300), (150_000, 140_000)],
)
def test_searchsorted(length, count, dtype):
    for seed, distribution in enumerate(DISTRIBUTIONS[:5] + DISTRIBUTIONS[-3:]):
        check_searchsorted(length, count, dtype, distribution, seed)


@given(seeds, st.sampled_from(DTYPES), st.sampled_from(DISTRIBUTIONS))
def test_searchsorted_of_any_size(seed, dtype, distribution):
    length, count = (2 ** np.random.default_rng(seed).uniform(0, 16, 2)).astype(int)
    check_searchsorted(length, count, dtype, distribution, seed)


@pytest.mark.parametrize("dtype", SOME_DTYPES, ids=str)
@pytest.mark.parametrize(("length", "count"), [(0, 2), (5, 1), (900, 3), (20, 50), (300, 400)])
def test_searchsorted_by_row(length, count, dtype):
    check_searchsorted_by_row(400, length, count, dtype)


def check_searchsorted_by_row(rows, length, count, dtype):
    table, queries = draw((rows, length), dtype, "specials"), draw((rows, count), dtype, seed=1)
    order = np.argsort(as_numbers(table), kind="stable")
    ordered = np.take_along_axis(table, order, 1)
    expected = np.int32(list(map(np.searchsorted, as_numbers(ordered), as_numbers(queries))))
    assert_identical(nx.searchsorted(ordered, queries), expected)
    assert_identical(nx.searchsorted(table, queries, sorter=order), expected)


@pytest.mark.parametrize("dtype", SOME_DTYPES, ids=str)
@pytest.mark.parametrize(("length", "count"), [(10, 100), (1000, 10), (200_000, 200_000)])
def test_searchsorted_stays_in_range_on_nonsense(length, count, dtype):
    table, queries = draw((length,), dtype, "any bits"), draw((count,), dtype, "any bits", 1)
    for sorter in (
        None,
        draw((length,), "int64", "specials"),
        draw((length,), "uint32", "any bits"),
    ):
        positions = np.asarray(nx.searchsorted(table, queries, "right", sorter))
        assert 0 <= positions.min() <= positions.max() <= length


def check_unique(x, size, equal_nan):
    _, index, inverse, counts = np.unique(as_numbers(x), True, True, True, equal_nan=equal_nan)
    if equal_nan:
        assert nx.count_unique(x) == len(index)
    if size is not None:
        padding = (0, max(size - len(index), 0))
        index = np.pad(index[:size], padding, constant_values=index[0])
        counts = np.pad(counts[:size], padding)
    expected = [x[index], index, inverse, counts]
    for extras in ([True, True, True], [True, False, False], [False, False, True]):
        results = nx.unique(x, *extras, size=size, equal_nan=equal_nan)
        wanted = [array for array, want in zip(expected, [True, *extras], strict=True) if want]
        for actual, array in zip(results, wanted, strict=True):
            assert_identical(actual, array)


@pytest.mark.parametrize("dtype", SOME_DTYPES, ids=str)
@pytest.mark.parametrize(("length", "size"), [(1, 2), (70, None), (3000, 10), (150_000, 100_000)])
def test_unique(length, size, dtype):
    for seed, distribution in enumerate(DISTRIBUTIONS):
        check_unique(draw((length,), dtype, distribution, seed), size, equal_nan=seed % 2 == 0)


@given(seeds, st.sampled_from(DTYPES), st.sampled_from(DISTRIBUTIONS), st.booleans())
def test_unique_of_any_size(seed, dtype, distribution, equal_nan):
    length, size = (2 ** np.random.default_rng(seed).uniform(0, 15, 2)).astype(int)
    check_unique(
        draw((length,), dtype, distribution, seed), size - 1 if seed % 3 else None, equal_nan
    )


@pytest.mark.parametrize("span", [1000, 400_000])
def test_unique_of_a_narrow_range(span):
    x = np.random.default_rng(0).integers(-span // 3, span, 600_000, np.int32)
    check_unique(x * 4, span // 2, True)


def sparse(shape, dtype, density, seed=0):
    x = draw(shape, dtype, "specials", seed)
    return np.where(np.random.default_rng(seed).random(shape) < density, x, np.zeros_like(x))


@pytest.mark.parametrize("dtype", SOME_DTYPES, ids=str)
@pytest.mark.parametrize(
    "shape", [(1,), (63,), (5, 13), (3, 1, 50, 7), (700, 1001), (900_001,)], ids=str
)
def test_nonzero(shape, dtype):
    for seed, density in enumerate([0, 0.001, 0.3, 1]):
        x = sparse(shape, dtype, density, seed)
        expected = np.argwhere(as_numbers(x))
        assert_identical(nx.argwhere(x), expected)
        size = x.size // 5 + 2
        padded = np.pad(
            expected[:size], ((0, max(size - len(expected), 0)), (0, 0)), constant_values=-3
        )
        assert_identical(nx.argwhere(x, size=size, fill_value=-3), padded)
        assert_identical(np.stack(nx.nonzero(x, size=size, fill_value=-3), 1), padded)
        with jax.enable_x64(dtype.itemsize == 8):
            np.testing.assert_array_equal(np.stack(nx.nonzero(x), 1), expected)
            np.testing.assert_array_equal(nx.flatnonzero(x), np.flatnonzero(as_numbers(x)))


@pytest.mark.parametrize("dtype", SOME_DTYPES, ids=str)
@pytest.mark.parametrize(
    "shape",
    [
        (100, 3, 1),
        (90, 64, 1),
        (9, 131, 1),
        (1, 900_001, 1),
        (2, 150_000, 3),
        (30, 4, 5),
        (1, 600, 4100),
    ],
    ids=str,
)
def test_count_nonzero(shape, dtype):
    for x in (sparse(shape, dtype, 0.5), np.ones(shape, dtype)):
        assert_identical(nx.count_nonzero(x, 1), (as_numbers(x) != 0).sum(1))


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
@pytest.mark.parametrize("shape", [(7,), (3, 1, 9), (127, 127, 127, 127, 127)], ids=str)
def test_unravel_index(shape, dtype):
    bits = draw((1500,), dtype, "any bits")
    for x in (draw((1500,), dtype, "specials"), bits, bits >> (8 * dtype.itemsize - 5)):
        total = int(np.prod(shape))
        flat = [min(i, total - 1) if i >= 0 else max(i + total, 0) for i in x.tolist()]
        expected = np.array(np.unravel_index(flat, shape)).astype(dtype)
        assert_identical(np.stack(nx.unravel_index(x, shape)), expected)


@given(st.integers(1, 2**31 - 1), seeds)
def test_unravel_index_divides_exactly_beside_each_multiple(extent, seed):
    multiples = np.random.default_rng(seed).integers(0, (2**31 - 1) // extent, 300, endpoint=True)
    x = np.clip(multiples * extent + np.arange(300) % 3 - 1, 0, 2**31 - 2).astype(np.int32)
    assert_identical(
        np.stack(nx.unravel_index(x, (2**31 - 1, extent))), np.stack(np.divmod(x, extent))
    )


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
@pytest.mark.parametrize(
    ("count", "length"),
    [(0, 3), (50, 1), (50, 500), (300_001, 200), (300_001, 50_000), (90_000, 200_000)],
)
def test_bincount(count, length, dtype):
    rng = np.random.default_rng(0)
    x = np.where(
        rng.random(count) < 0.9,
        rng.integers(0, length, count).astype(dtype),
        draw((count,), dtype, "specials"),
    )
    kept = x < length if length <= np.iinfo(dtype).max else np.ones(count, bool)
    bins = np.maximum(x[kept], 0).astype(np.int64)
    expected = np.bincount(bins, minlength=length)
    assert_identical(nx.bincount(x, length=length), expected)
    with jax.enable_x64(dtype.itemsize == 8):
        np.testing.assert_array_equal(nx.bincount(x, length=length), expected)

    for weight_dtype in ("int8", "uint32", "int64"):
        weights, expected = draw((count,), weight_dtype, "any bits"), np.zeros(length, weight_dtype)
        np.add.at(expected, bins, weights[kept])
        assert_identical(nx.bincount(x, weights, length=length), expected)
    for weight_dtype in FLOATS[2:]:
        weights = draw((count,), weight_dtype)
        terms = as_numbers(weights[kept])
        result = nx.bincount(x, weights, length=length)
        assert result.dtype == weight_dtype
        assert_identical(nx.bincount(x, weights, length=length), result)
        exact, mass = (np.bincount(bins, t, length) for t in (terms, abs(terms)))
        summing = 16 * np.finfo(np.promote_types(weight_dtype, "f4")).eps * mass
        rounding = float(jnp.finfo(weight_dtype).eps) * abs(exact) + float(
            jnp.finfo(weight_dtype).tiny
        )
        assert (abs(as_numbers(np.asarray(result)) - exact) <= summing + rounding).all()


@pytest.mark.parametrize("crowded", [-5, 0, 150_000, 199_999, 200_000])
def test_a_crowded_bin_among_more_bins_than_ids(crowded):
    rng, length = np.random.default_rng(0), 200_000
    x = np.where(rng.random(90_001) < 0.6, crowded, rng.integers(0, length, 90_001))
    weights = rng.integers(-9, 9, len(x)).astype(np.float64)
    x[-1], weights[-1] = 77, np.nan  # which stays in its own bin
    assert_identical(nx.bincount(x, length=length), np.bincount(x.clip(0), None, length)[:length])
    expected = np.bincount(x.clip(0), weights, length)[:length]
    for dtype in ("float32", "float64"):
        np.testing.assert_array_equal(
            nx.bincount(x, weights.astype(dtype), length=length), expected
        )


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("repeats", [1, 100])
def test_each_bin_has_its_own_range_and_special_values(repeats, dtype):
    inf, nan, large = np.inf, np.nan, np.finfo(dtype).max / 1024
    terms = [[1e-30, 3e-30], [large, 1], [inf, 1], [-inf, -inf], [inf, -inf], [nan, inf], [5, -5]]
    weights = np.tile(np.array(terms, dtype), repeats)
    totals = nx.bincount(np.arange(7).repeat(2 * repeats), weights.ravel(), length=8)
    expected = np.multiply(repeats, [4e-30, large, inf, -inf, nan, nan, 0, 0])
    np.testing.assert_allclose(totals, expected, rtol=16 * np.finfo(dtype).eps)


@given(seeds, st.sampled_from(DTYPES), st.sampled_from(DTYPES))
def test_where_with_any_broadcast(seed, condition_dtype, dtype):
    rng = np.random.default_rng(seed)
    rank = rng.integers(5)
    full = (2 ** (rng.dirichlet(np.ones(rank + 1))[:rank] * 20)).astype(int)
    shapes = [tuple(np.where(rng.random(rank) < 0.6, full, 1)[rng.integers(2) :]) for _ in range(3)]
    condition = sparse(shapes[0], condition_dtype, 0.7, seed)
    x, y = (draw(shape, dtype, "any bits", seed + i) for i, shape in enumerate(shapes[1:]))
    assert_identical(nx.where(condition, x, y), np.where(as_numbers(condition) != 0, x, y))
