"""The CUDA kernels against NumPy, on both sides of each of their own changes of algorithm.

Together these launch every kernel, so this is the file to run under compute-sanitizer.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import numr_jax as nx
from numr_jax import _ffi_call
from tests import test_conv_kernels as convolving
from tests import test_search_kernels as searching
from tests import test_solver_kernels as solving
from tests import test_sort_kernels as sorting
from tests.data import as_numbers, assert_identical, draw
from tests.ops import needs_gpu
from tests.test_search_kernels import x64  # noqa: F401

pytestmark = needs_gpu

WIDTHS = [np.dtype(d) for d in (jnp.float8_e5m2, "int16", "float32", "uint32", "float64")]
every_width = pytest.mark.parametrize("dtype", WIDTHS, ids=str)


@every_width
@pytest.mark.parametrize(
    "shape",
    [
        (1500, 3, 1),  # several rows in a thread
        (9, 500, 1),  # in a warp
        (2, 4096, 1),  # in a block
        (3, 5, 100),
        (1, 1030, 5),
        (2, 4097, 1),  # one tile of the radix sort
        (1, 90_000, 1),  # more tiles than one look back takes in
        (2, 9000, 2),
    ],
    ids=str,
)
def test_sort(shape, dtype):
    for seed, distribution in enumerate(["specials", "few values"]):
        sorting.check_sort(draw(shape, dtype, distribution, seed), 1, descending=seed == 1)


@pytest.mark.parametrize("dtype", ["int8", "float16", "int64"])
def test_sort_with_the_other_kind_of_key(dtype):
    for shape in [(9, 50, 1), (2, 50, 9), (1, 9000, 1), (1, 9000, 2)]:
        sorting.check_sort(draw(shape, dtype, "specials"), 1, descending=False)
    for length in (1000, 270_000):
        searching.check_unique(draw((length,), dtype, "specials"), 999, equal_nan=False)


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_sort_skips_the_bytes_that_never_vary(dtype):
    for mask in (0, 0xFF00, 0x7F00FF, 0x7FFF00FF):
        sorting.check_sort(draw((2, 9000), dtype, "any bits") & mask, 1, descending=False)


@every_width
@pytest.mark.parametrize(
    ("shape", "k"),
    [
        ((150, 5, 1), 1),  # a lane for each row
        ((150, 77, 1), 2),  # teams of lanes
        ((70, 60, 1), 3),
        ((9, 7, 1), 7),
        ((9, 60, 1), 13),
        ((9, 300, 1), 25),
        ((2, 300, 5), 1),
        ((3, 19, 45), 6),
        ((1, 300, 3), 16),
        ((5, 120, 1), 40),  # a network
        ((40, 600, 1), 4),  # warps, whose sample overlaps itself
        ((9, 2048, 1), 32),
        ((2, 300, 5), 20),
        ((2048, 2049, 1), 3),
        ((1, 9000, 3), 20),
        ((1, 9000, 240), 100),  # transposed
        ((2, 350_001, 3), 1000),
        ((3, 4200, 1), 33),  # radix selection
        ((1, 3000, 3), 100),
        ((2048, 1030, 1), 33),  # in narrow blocks
        ((1, 100_000, 1), 9000),  # in several blocks, and a radix sort
        ((2, 8200, 1), 9),  # groups
        ((1, 70_001, 1), 2),
        ((1, 70_001, 2), 1050),
        ((1, 5000, 1), 4000),  # a radix sort alone
    ],
    ids=str,
)
def test_top_k(shape, k, dtype):
    for seed, distribution in enumerate(["specials", "ascending", "constant"]):
        x = draw(shape, dtype, distribution, seed)
        sorting.check_top_k(x, k, 1, "largest" if seed else "smallest")


@pytest.mark.parametrize("dtype", ["int32", "int64"])
@pytest.mark.parametrize("length", [9000, 100_000])
def test_top_k_skips_the_digits_that_ties_share(length, dtype):
    for mask in (0xF, 0xFF00, 0x7F00FF, 0x40000FFF):
        sorting.check_top_k(draw((2, length), dtype, "any bits") & mask, 2000, 1, "largest")


@every_width
@pytest.mark.parametrize("length", [1, 256, 4096, 4097, 16_384, 16_385, 270_000])
def test_searchsorted_in_a_tree(length, dtype):
    searching.check_searchsorted(length, 2**18 + 5, dtype, "specials", 0)


@every_width
@pytest.mark.parametrize(("rows", "length"), [(30_001, 5), (2001, 64), (600, 300), (50, 5000)])
def test_searchsorted_in_a_table_per_row(rows, length, dtype):
    searching.check_searchsorted_by_row(rows, length, 2**18 // rows + 1, dtype)


@every_width
@pytest.mark.parametrize(("length", "size"), [(1000, 2000), (9000, 5), (270_000, 300)])
def test_unique(length, size, dtype):
    searching.check_unique(draw((length,), dtype, "specials", 1), size, equal_nan=size == 300)


@pytest.mark.parametrize("dtype", ["float32", "int64"])
@pytest.mark.parametrize(
    ("count", "extras", "size"),
    [
        (3, [], 5),
        (4095, [0], 4096),  # as many as the hash table takes
        (4096, [0], 100),
        (30_000, [], None),
        (700, [0, -np.inf, np.nan], None),
        (9, [0.0, -0.0, np.nan], 20),  # patterns that tie
    ],
    ids=str,
)
def test_unique_of_few_values(count, extras, size, dtype):
    with np.errstate(invalid="ignore"):
        values = np.append(7 * np.arange(count) - 99, extras).astype(dtype)
    x = np.random.default_rng(0).choice(values, 2**21 + 77)
    searching.check_unique(x, size, equal_nan=True)
    if size is None:  # no block then sees many, and NaNs differ
        searching.check_unique(np.sort(x), size, equal_nan=False)


@every_width
@pytest.mark.parametrize("shape", [(50, 7), (3, 5000), (1, 270_000)], ids=str)
def test_nonzero_by_row(shape, dtype):
    x, size = searching.sparse(shape, dtype, 0.3), shape[1] // 3
    rows = [np.append(np.flatnonzero(row), [-1] * size)[:size] for row in as_numbers(x)]
    for wide in {True, dtype.itemsize == 8}:
        with jax.enable_x64(wide):
            found = jax.vmap(lambda row: nx.flatnonzero(row, size=size, fill_value=-1))(x)
        np.testing.assert_array_equal(found, rows)


@every_width
@pytest.mark.parametrize(
    "shape", [(99, 37, 1), (2, 70_001, 1), (2, 900, 3), (3, 7, 40), (1, 99, 260)], ids=str
)
def test_count_nonzero(shape, dtype):
    x = searching.sparse(shape, dtype, 0.5)
    assert_identical(nx.count_nonzero(x, 1), (as_numbers(x) != 0).sum(1))


@pytest.mark.parametrize("dtype", ["int32", "uint32", "int64", "uint64"])
def test_unravel_index(dtype):
    searching.test_unravel_index((127,) * 5, np.dtype(dtype))


@pytest.mark.parametrize(
    ("count", "length"),
    [(100, 9), (20_000, 100), (600_000, 3000), (30_000, 50_000), (600_000, 500_000)],
)
def test_bincount(count, length):
    searching.test_bincount(count, length, np.dtype("int32"))


def test_bincount_in_several_windows():
    x = np.random.default_rng(0).integers(0, 60_001, (40, 60_001), np.int32)
    expected = [np.bincount(row, minlength=60_001) for row in x]
    assert_identical(jax.vmap(lambda row: nx.bincount(row, length=60_001))(x), expected)


@every_width
@pytest.mark.parametrize("condition_dtype", ["bool", "float16", "int32", "float64"])
def test_where(condition_dtype, dtype):
    for shapes in [
        [(1001,), (1001,), ()],
        [(5, 1), (5, 48), (48,)],
        [(9, 1, 3), (9, 7, 3), (7, 1)],
    ]:
        condition = searching.sparse(shapes[0], np.dtype(condition_dtype), 0.5)
        x, y = (draw(shape, dtype, "any bits", i) for i, shape in enumerate(shapes[1:]))
        assert_identical(nx.where(condition, x, y), np.where(as_numbers(condition) != 0, x, y))


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("dtype", ["float8_e5m2", "bfloat16", "float16", "float32", "float64"])
@pytest.mark.parametrize(
    ("x_shape", "w_shape", "options"),
    [
        ((3, 70, 19, 21), (70, 1, 3, 5), {"padding": ((1, 1), (4, 0))}),  # pairs of groups
        ((1, 131, 5, 9), (131, 1, 2, 3), {}),  # several slices of them
        ((2, 3, 30, 25), (3, 1, 19, 11), {"stride": (2, 1), "padding": ((9, 9), (-1, 2))}),
        ((2, 4, 1, 700), (20, 1, 1, 40), {"dilation": (1, 3)}),  # several filters, in one row
        ((2, 3, 1, 301), (3, 1, 1, 9), {"padding": ((0, 0), (4, 4))}),  # which is not aligned
        ((2, 3, 3, 44), (3, 1, 2, 13), {"padding": ((1, 0), (7, 5))}),  # packed rows
        ((2, 4, 3, 28), (10, 2, 1, 4), {"padding": ((0, 0), (3, 0))}),
        ((3, 6, 21, 19), (14, 3, 3, 5), {"stride": (2, 1), **convolving.SAME}),  # a filter bank
        ((2, 8, 9, 11), (16, 4, 6, 2), {"spread": (2, 2), "padding": ((4, 1), (1, 3))}),
        *(  # marching
            ((2, c, 37, width), (c, 1, k, k), convolving.SAME)
            for c, k, width in [(34, 3, 24), (3, 3, 27), (3, 5, 30), (9, 7, 29), (3, 9, 26)]
        ),
    ],
    ids=str,
)
def test_convolution(x_shape, w_shape, options, dtype, channels_last):
    convolving.check(x_shape, w_shape, jnp.dtype(dtype), channels_last, **options)


# All three passes of these are products of patches. Their tiles have each width.
PATCHES = [
    ((3, 9, 19, 21), (27, 9, 3, 3), convolving.SAME),
    ((2, 23, 24, 23), (43, 23, 2, 2), {"stride": (2, 1), "dilation": (1, 2), **convolving.SAME}),
    ((2, 38, 1, 901), (122, 19, 1, 3), {"padding": ((0, 0), (7, -2))}),
    ((5, 35, 20, 17), (130, 35, 2, 1), {"stride": (1, 3)}),
    ((2, 10, 15, 16), (11, 10, 4, 3), {"spread": (2, 3), "dilation": (3, 1), **convolving.SAME}),
]


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "float64"])
@pytest.mark.parametrize(("x_shape", "w_shape", "options"), PATCHES, ids=str)
def test_convolution_by_patches(x_shape, w_shape, options, dtype, channels_last, monkeypatch):
    native, plan = set(), _ffi_call.workspace_per_item

    def record(target, *rest):
        size = plan(target, *rest)
        native.add(target)
        return size

    monkeypatch.setattr(_ffi_call, "workspace_per_item", record)
    options = options | {"whole_numbers": dtype == "float32", "precision": "default"}
    convolving.check(x_shape, w_shape, jnp.dtype(dtype), channels_last, **options)
    assert len(native) == 3


def test_patches_with_several_sets_of_weights():
    rng = np.random.default_rng(0)
    shapes = [(3, 8, 9, 99, 99), (3, 27, 9, 3, 3), (3, 27)]
    x, w, bias = (rng.integers(-1, 2, shape).astype("f4") for shape in shapes)

    def passes(*arrays):
        y, pull_back = jax.vjp(nx.conv2d, *arrays)
        return y, *pull_back(jnp.sign(y))

    with jax.default_matmul_precision("default"):
        together = jax.jit(jax.vmap(passes))
        assert together.lower(x, w, bias).as_text().count("@numr_conv") == 3
        results = together(x, w, bias)
    for i, arrays in enumerate(zip(x, w, bias, strict=True)):
        for result, expected in zip(results, passes(*arrays), strict=True):
            np.testing.assert_allclose(result[i], expected, atol=0.1)


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(("precision", "tolerance"), [("default", 5e-4), ("highest", 5e-6)])
def test_patches_take_a_bias_and_keep_a_nan_in_its_windows(precision, tolerance, channels_last):
    x, w, bias = (solving.normal(*s, dtype="f4") for s in [(2, 14, 40, 33), (150, 7, 3, 3), (150,)])
    x[1, 8, 5, 0] = np.nan if precision == "default" else 0
    geometry = (2, (1, 1), convolving.SAME["padding"], (1, 1), (1, 1))
    expected = convolving.reference(x, w, np.zeros, *geometry)[1][0] + bias[:, None, None]
    if channels_last:
        x, expected = (a.transpose(0, 2, 3, 1) for a in (x, expected))
        w = w.transpose(2, 3, 1, 0)
    with jax.default_matmul_precision(precision):
        y = nx.conv2d(x, w, bias, padding="same", groups=2, channels_last=channels_last)
    np.testing.assert_array_equal(np.isnan(y), np.isnan(expected))
    error, size = (np.linalg.norm(np.nan_to_num(a)) for a in (np.asarray(y) - expected, expected))
    assert error < tolerance * size


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "float64"])
@pytest.mark.parametrize("shape", [(2, 9, 12), (2, 1, 96), (2, 41, 37)], ids=str)
def test_convolution_with_weights_for_each_image(shape, dtype):
    rng = np.random.default_rng(0)
    x, w = (rng.integers(-3, 4, (3, *s)).astype(dtype) for s in (shape, (5, 2, 1, 3)))
    convolve = partial(nx.conv2d, padding="same")
    assert_identical(jax.vmap(convolve)(x, w), np.stack(list(map(convolve, x, w))))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("batch", "n", "sides"),
    [
        *[(99, 2, 1), (9, 3, 2), (9, 8, 4), (5, 13, 70), (3, 23, 25), (3, 32, 1)],
        *[(3, 33, 2), (3, 45, 50), (2, 64, 64), (2, 65, 1), (2, 96, 3), (2, 127, 130)],
    ],
)
def test_solvers_in_teams_of_each_size(batch, n, sides, dtype):
    solving.test_solve_and_inv(batch, n, sides, dtype)
    solving.test_triangular(batch, n, sides, dtype)
    solving.test_cholesky(batch, n, sides, dtype)
    solving.test_determinants(batch, n, sides, dtype)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("n", [4, 7, 11, 17, 31, 41, 63, 95, 128])
def test_teams_substitute_one_or_two_sides(n, dtype):
    solving.test_triangular(3, n, 1 + n % 2, dtype)
    solving.check_solve(*(solving.normal(3, n, k, dtype=dtype, seed=k) for k in (n, 2 - n % 2)))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("n", "sides"), [(9, 1), (90, 5), (150, 1)])
def test_substitution_divides_by_subnormals(n, sides, dtype):
    tiny = np.finfo(dtype).tiny / 16
    x = nx.forward_sub(np.diag(np.full(n, tiny)), np.full((n, sides), 3 * tiny))
    assert_identical(x, np.full((n, sides), 3, dtype))


@pytest.mark.parametrize("n", [7, 22, 47, 94])
def test_teams_take_rectangular_and_singular_matrices(n):
    solving.test_lu_factor_matches_lapack((3, n, n // 2))
    solving.test_lu_factor_matches_lapack((3, n // 2, n))
    solving.test_the_gradient_of_det_at_singular_matrices(3, n)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("n", range(1, 17))
def test_solvers_with_a_thread_for_each_matrix(n, dtype):
    batch, sides = 2051, 1 + n % 3
    solving.test_triangular(batch, n, sides, dtype)
    solving.test_solve_and_inv(batch, n, sides, dtype)
    if n <= 8:
        solving.test_cholesky(batch, n, sides, dtype)
        solving.test_determinants(batch, n, sides, dtype)


def test_a_thread_for_each_matrix_pivots_as_lapack_does_and_takes_any_pivots():
    solving.test_lu_factor_matches_lapack((2051, 5, 5))
    solving.test_any_pivots_are_safe(2051, 6, "float64")
    a = solving.normal(2051, 4, 4)
    gradient = jax.grad(lambda a: nx.slogdet(a)[1].sum())(a)
    np.testing.assert_allclose(gradient, np.linalg.inv(a).mT, rtol=1e-6, atol=1e-9)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("batch", "n", "sides"), [(3, 129, 2), (1, 300, 1)])
def test_solvers_by_blocks(batch, n, sides, dtype):
    solving.test_triangular(batch, n, sides, dtype)
    solving.test_solve_and_inv(batch, n, sides, dtype)
    solving.test_determinants(batch, n, sides, dtype)
