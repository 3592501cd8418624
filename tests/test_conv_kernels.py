"""All three passes of the convolution kernels, against a float64 sum over the taps in NumPy."""

from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import numr_jax as nx
from tests.data import FLOATS, as_numbers, assert_identical
from tests.ops import ON_GPU, both_back_ends

pytestmark = pytest.mark.kernels

NO_PADDING = ((0, 0), (0, 0))


def reference(x, w, dy, groups, stride, padding, dilation, spread):
    """Returns the output and, for the function `dy(shape)`, the gradients. NCHW and OIHW."""
    x, w = as_numbers(x), as_numbers(w)
    places = []  # per axis and tap: the outputs that read an input, and which they read
    outputs = []
    for size, taps, s, (low, high), d, u in zip(
        x.shape[2:], w.shape[2:], stride, padding, dilation, spread, strict=True
    ):
        padded = max((size - 1) * u + 1, 0) + low + high
        outputs.append(max((padded - (taps - 1) * d - 1) // s + 1, 0))
        reads = [np.arange(outputs[-1]) * s + tap * d - low for tap in range(taps)]
        valid = [(at >= 0) & (at % u == 0) & (at // u < size) for at in reads]
        places.append(
            [(np.flatnonzero(ok), at[ok] // u) for at, ok in zip(reads, valid, strict=True)]
        )

    y = np.zeros((len(x), len(w), *outputs))
    cotangent, dx, dw = dy(y.shape), np.zeros_like(x), np.zeros_like(w)

    def grouped(a, axis=1):
        return a.reshape(*a.shape[:axis], groups, a.shape[axis] // groups, *a.shape[axis + 1 :])

    for i, j in product(*map(range, w.shape[2:])):
        into, out_of = (
            (..., rows[:, None], columns)
            for rows, columns in zip(places[0][i], places[1][j], strict=True)
        )
        xs, ws, dys = (
            grouped(x)[out_of],
            grouped(w, 0)[..., i, j],
            grouped(as_numbers(cotangent))[into],
        )
        grouped(y)[into] += np.einsum("ngchw,goc->ngohw", xs, ws, optimize=True)
        grouped(dx)[out_of] += np.einsum("ngohw,goc->ngchw", dys, ws, optimize=True)
        grouped(dw, 0)[..., i, j] = np.einsum("ngchw,ngohw->goc", xs, dys, optimize=True)
    return cotangent, (y, dx, dw)


def run(x, w, dy, groups, stride, padding, dilation, spread, channels_last, precision=None):
    numbers = ("NHWC", "HWIO", "NHWC") if channels_last else None
    images, weights = ((0, 2, 3, 1), (2, 3, 1, 0)) if channels_last else (range(4), range(4))

    @jax.jit
    def passes(x, w, dy):
        def conv(x, w):
            return nx.conv_general_dilated(
                x, w, stride, padding, spread, dilation, numbers, groups, 1, precision
            )

        y, pull_back = jax.vjp(conv, x, w)
        return y, *pull_back(dy)

    with jax.enable_x64():
        results = passes(x.transpose(images), w.transpose(weights), dy.transpose(images))
    orders = (images, images, weights)
    return [
        np.asarray(a).transpose(np.argsort(order)) for a, order in zip(results, orders, strict=True)
    ]


def check(
    x_shape,
    w_shape,
    dtype,
    channels_last,
    stride=(1, 1),
    padding=NO_PADDING,
    dilation=(1, 1),
    spread=(1, 1),
    whole_numbers=False,
    precision=None,
):
    rng = np.random.default_rng(0)

    def sample(shape):
        return (rng.integers(-4, 5, shape) if whole_numbers else rng.standard_normal(shape)).astype(
            dtype
        )

    x, w = sample(x_shape), sample(w_shape)
    geometry = (x_shape[1] // w_shape[1], stride, padding, dilation, spread)
    dy, expected = reference(x, w, sample, *geometry)
    tolerance = (
        0
        if whole_numbers
        else {"float64": 1e-14, "float32": 5e-6}.get(x.dtype.name, float(jnp.finfo(dtype).eps))
    )
    for name, actual, exact in zip(
        ["y", "dx", "dw"], run(x, w, dy, *geometry, channels_last, precision), expected, strict=True
    ):
        assert (actual.shape, actual.dtype) == (exact.shape, x.dtype)
        if whole_numbers:
            exact = as_numbers(exact.astype(dtype))
        scale = max(np.linalg.norm(exact), 4 * bool(exact.any()))  # a few terms may cancel
        assert np.linalg.norm(as_numbers(actual) - exact) <= tolerance * scale, name


SAME = {"padding": ((1, 1), (1, 1))}
DENSE = {
    "Winograd": ((3, 35, 22, 31), (83, 35, 3, 3), SAME),
    "Winograd, grouped": ((2, 48, 30, 30), (40, 24, 3, 3), {}),
    "Winograd, many channels": ((4, 150, 12, 9), (140, 150, 3, 3), SAME),
    "Winograd, few tiles": ((2, 270, 7, 8), (75, 270, 3, 3), SAME),
    "Winograd, 5x5": ((2, 35, 21, 18), (83, 35, 5, 5), {"padding": ((2, 2), (4, 1))}),
    "Winograd, 5x5 on few tiles": ((2, 140, 9, 10), (150, 140, 5, 5), SAME),
    "Winograd, in a row": ((2, 99, 1, 1001), (131, 99, 1, 3), {"padding": ((0, 0), (2, 0))}),
    "Winograd, in each row": ((2, 130, 9, 75), (140, 130, 1, 5), {"dilation": (4, 1), **SAME}),
    "Winograd, dilated": ((2, 35, 45, 37), (51, 35, 3, 3), {"dilation": (2, 3), **SAME}),
    "Winograd, dilated row": ((2, 90, 1, 1500), (99, 90, 1, 3), {"dilation": (1, 64)}),
    "stem": ((2, 3, 61, 75), (27, 3, 7, 7), {"stride": (2, 2), "padding": ((3, 3), (3, 3))}),
    "pointwise": ((3, 70, 9, 13), (50, 70, 1, 1), {}),
    "strided pointwise": ((2, 20, 15, 40), (33, 20, 1, 1), {"stride": (2, 2)}),
    "tiny images": ((1, 130, 3, 3), (290, 130, 3, 3), SAME),
    "one pixel": ((1, 100, 1, 1), (48, 100, 1, 1), {}),
    "few pixels": ((2, 37, 3, 2), (45, 37, 3, 3), SAME),
    "few pixels, whole vectors": ((1, 21, 2, 3), (48, 21, 3, 3), SAME),
    "transposed": ((2, 17, 9, 21), (19, 17, 4, 4), {"spread": (2, 2), "padding": ((2, 2), (2, 2))}),
    "wide dilation": (
        (2, 24, 1, 3000),
        (24, 24, 1, 3),
        {"dilation": (1, 900), "padding": ((0, 0), (1800, 0))},
    ),
    "few filters": ((2, 131, 9, 11), (9, 131, 3, 2), SAME),
    "few filters, grouped": ((2, 140, 1, 300), (6, 70, 1, 3), {}),
    "a single column": ((2, 5, 300, 1), (7, 5, 4, 1), {}),
}
FEW_CHANNELS = {
    "depthwise": ((3, 37, 30, 45), (37, 1, 3, 3), SAME),
    "depthwise, strided": ((2, 150, 31, 40), (150, 1, 5, 5), {"stride": (2, 2), **SAME}),
    "depthwise, halving": ((3, 9, 27, 13), (9, 1, 3, 3), {"stride": (2, 2), **SAME}),
    "depthwise, small": ((5, 40, 7, 7), (40, 1, 7, 7), {"padding": ((3, 3), (3, 3))}),
    "depthwise, dilated": ((2, 21, 27, 29), (21, 1, 3, 9), {"dilation": (2, 3), **SAME}),
    "depthwise, halving small": ((3, 20, 28, 27), (20, 1, 3, 3), {"stride": (2, 2), **SAME}),
    "depthwise, dilated square": ((2, 5, 33, 35), (5, 1, 3, 3), {"dilation": (6, 2), **SAME}),
    "colour blur": ((2, 3, 170, 150), (3, 1, 5, 5), {"padding": ((2, 2), (2, 2))}),
    "multiplier": ((2, 18, 12, 20), (54, 1, 3, 3), {}),
    "multiplier, small": ((2, 40, 5, 4), (80, 1, 3, 3), SAME),
    "far apart": ((1, 64, 1, 8001), (64, 1, 1, 2), {"stride": (1, 1000), "dilation": (1, 8000)}),
    "stereo": ((1, 2, 1, 1249), (2, 1, 1, 1000), {}),
    "causal": ((2, 70, 1, 900), (70, 1, 1, 4), {"padding": ((0, 0), (3, 0))}),
    "ResNeXt": ((2, 32, 14, 29), (32, 4, 3, 3), SAME),
    "stencil": ((1, 1, 300, 411), (1, 1, 3, 3), {}),
    "long filter": ((2, 1, 1, 9000), (2, 1, 1, 1100), {}),
    "many boxes": ((150, 2, 30, 30), (2, 2, 2, 2), {}),
}


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("dtype", [np.float32, np.float64, jnp.bfloat16])
@pytest.mark.parametrize("name", [*DENSE, *FEW_CHANNELS])
def test_accuracy(name, dtype, channels_last):
    x_shape, w_shape, options = (DENSE | FEW_CHANNELS)[name]
    check(x_shape, w_shape, dtype, channels_last, **options)


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("name", FEW_CHANNELS)
@both_back_ends
def test_small_integers_are_exact(name, channels_last, back_end):
    x_shape, w_shape, options = FEW_CHANNELS[name]
    check(x_shape, w_shape, np.float32, channels_last, **options, whole_numbers=True)


@pytest.mark.parametrize("name", [name for name in DENSE if "Winograd" in name])
def test_the_highest_precision_turns_winograd_off(name, on_cpu):
    x_shape, w_shape, options = DENSE[name]
    with pytest.raises(AssertionError):
        check(x_shape, w_shape, np.float32, True, **options, whole_numbers=True)
    check(x_shape, w_shape, np.float32, True, **options, whole_numbers=True, precision="highest")
    with jax.default_matmul_precision("highest"):
        check(x_shape, w_shape, np.float32, True, **options, whole_numbers=True)


@pytest.mark.parametrize("ignored_by", ["cropping", "a masked loss"])
@pytest.mark.parametrize("name", [name for name in DENSE if "Winograd" in name])
def test_huge_inputs_that_are_ignored_leave_no_trace(name, ignored_by, on_cpu):
    x_shape, w_shape, options = DENSE[name]
    rng, dilation = np.random.default_rng(0), options.get("dilation", (1, 1))
    x, w = (rng.standard_normal(shape, np.float32) for shape in (x_shape, w_shape))
    x[..., -3:] = -1e9
    cropped, masked = (3, 0) if ignored_by == "cropping" else (0, 3)

    def cotangent(shape):
        return rng.standard_normal(shape, np.float32) * (np.arange(shape[3]) < shape[3] - masked)

    # Each left padding puts the first ignored column elsewhere in a tile.
    for low in range(2):
        padding = ((0, 0), (low, -cropped))
        geometry = (x_shape[1] // w_shape[1], (1, 1), padding, dilation, (1, 1))
        dy, expected = reference(x, w, cotangent, *geometry)
        for actual, exact in zip(run(x, w, dy, *geometry, False), expected, strict=True):
            assert np.linalg.norm(actual - exact) <= 5e-6 * np.linalg.norm(exact)


def test_a_weight_gradient_over_many_small_planes():
    check((400_000, 1, 1, 2), (1, 1, 1, 3), np.float32, False, padding=((0, 0), (1, 1)))


def test_the_least_normal_weights_count(on_cpu):
    x, w = np.full((40, 40, 65), 1e30, "f4"), np.full((3, 3, 65, 4), 2e-38, "f4")
    np.testing.assert_allclose(nx.conv2d(x, w, channels_last=True), 9 * 65 * 2e-8, rtol=1e-5)


def check_random_geometry(seed, dtype, channels_last):
    rng = np.random.default_rng(seed)

    def some(most, chance=1.0):
        return int(most ** rng.random()) if rng.random() < chance else 1

    groups, channels, filters = some(40, 0.5), some(24, 0.6), some(40, 0.7)
    sizes, taps = (some(40), some(120)), (some(6), some(9))
    stride, dilation, spread = ((some(5, 0.4), some(5, 0.4)) for _ in range(3))
    padding = tuple(tuple(rng.integers(-min(size // 2, 3), 7, 2).tolist()) for size in sizes)
    x_shape, w_shape = (some(4), groups * channels, *sizes), (groups * filters, channels, *taps)
    check(x_shape, w_shape, dtype, channels_last, stride, padding, dilation, spread)


@given(st.integers(0, 2**32), st.sampled_from([np.float32, np.float64, np.float16]), st.booleans())
def test_any_geometry(seed, dtype, channels_last):
    check_random_geometry(seed, dtype, channels_last)


@given(st.integers(0, 2**32), st.sampled_from([np.float32, np.float64]), st.booleans())
def test_any_layer_for_winograd(seed, dtype, channels_last):
    rng = np.random.default_rng(seed)
    groups, channels, filters = rng.integers([1, 24, 24], [3, 80, 80]).tolist()
    sizes, dilation = rng.integers(1, 33, 2).tolist(), rng.choice([1, 1, 2, 3], 2).tolist()
    taps = int(rng.choice([3, 5]))
    padding = [tuple(rng.integers(-min(size // 2, 2), 8, 2).tolist()) for size in sizes]
    window = (1 if rng.random() < 0.2 else taps, taps)
    shapes = (2, groups * channels, *sizes), (groups * filters, channels, *window)
    check(*shapes, dtype, channels_last, padding=padding, dilation=dilation)


def check_random_depthwise_layer(seed, dtype, channels_last, most_groups=20, **options):
    """Square and flat windows with equal strides have kernels of their own."""
    rng = np.random.default_rng(seed)
    groups, *sizes = (int(most ** rng.uniform(0.1, 1)) for most in (most_groups, 200, 200))
    taps, scale = int(rng.choice([3, 3, 5, 7])), rng.integers(4)
    stride, dilation, spread = ((1 + int(scale == i),) * 2 for i in range(3))
    padding = [tuple(rng.integers(-min(size // 2, 2), 8, 2).tolist()) for size in sizes]
    window = (taps, taps)
    if rng.random() < 0.3:
        window, sizes, padding[0] = (1, taps - seed % 2), (1 + seed % 3, 9 * sizes[1]), (0, 0)
    shapes = (2, groups, *sizes), (groups * int(rng.choice([1, 1, 2])), 1, *window)
    check(*shapes, dtype, channels_last, stride, padding, dilation, spread, **options)


@given(st.integers(0, 2**32), st.sampled_from([np.float32, np.float64, np.float16]), st.booleans())
def test_any_depthwise_layer(seed, dtype, channels_last):
    check_random_depthwise_layer(seed, dtype, channels_last)


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("seed", range(25))
def test_a_depthwise_bfloat16_layer_is_rounded_once(seed, channels_last, on_cpu):
    """It is widened in registers, where a vector holds twice as many lanes."""
    check_random_depthwise_layer(seed, jnp.bfloat16, channels_last, 100, whole_numbers=True)


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("shape", [(2, 67, 9, 35), (2, 5, 20, 70), (3, 33, 1, 600), (2, 40, 4, 5)])
@pytest.mark.parametrize("poisoned", ["x", "w"])
def test_depthwise_bfloat16_is_float32_rounded(shape, channels_last, poisoned, on_cpu):
    """With a bias, and with infinities and NaNs that must not reach the lane beside theirs."""
    rng = np.random.default_rng(0)
    groups, rows = shape[1], min(shape[2], 3)
    x, w, bias = (
        rng.integers(-40, 41, size).astype("f4") for size in (shape, (groups, 1, rows, 3), groups)
    )
    (x if poisoned == "x" else w).flat[[0, 13, 22, -1]] = np.inf, np.nan, -np.inf, -np.nan
    if channels_last:
        x, w = x.transpose(0, 2, 3, 1), w.transpose(2, 3, 1, 0)

    def conv(dtype):
        arrays = (array.astype(dtype) for array in (x, w, bias))
        y = nx.conv2d(*arrays, padding="same", groups=groups, channels_last=channels_last)
        return as_numbers(np.asarray(y).astype(jnp.bfloat16))

    np.testing.assert_array_equal(conv(jnp.bfloat16), conv(np.float32))


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize(
    "name",
    [
        "Winograd",
        "Winograd, 5x5",
        "Winograd, dilated",
        "Winograd, in each row",
        "stem",
        "transposed",
        "few filters",
        "depthwise",
        "depthwise, halving small",
        "colour blur",
        "stencil",
    ],
)
@both_back_ends
def test_a_nan_or_infinity_reaches_only_its_windows(name, poison, channels_last, back_end):
    if ON_GPU and back_end == "native" and name in DENSE:
        pytest.skip("it is left to cuDNN, which may spread them further")
    x_shape, w_shape, options = (DENSE | FEW_CHANNELS)[name]
    rng = np.random.default_rng(0)
    x, w = (rng.standard_normal(shape, np.float32) for shape in (x_shape, w_shape))
    x[0, 0, 4, 5] = x[-1, -1, -1, -1] = poison
    options = {
        "stride": (1, 1),
        "padding": NO_PADDING,
        "dilation": (1, 1),
        "spread": (1, 1),
    } | options
    geometry = (x_shape[1] // w_shape[1], *options.values())
    with np.errstate(invalid="ignore"):
        dy, expected = reference(x, w, lambda shape: np.ones(shape, np.float32), *geometry)
    for actual, exact in zip(run(x, w, dy, *geometry, channels_last), expected, strict=True):
        np.testing.assert_allclose(actual, exact, rtol=1e-4, atol=1e-2)


@pytest.mark.parametrize("channels_last", [False, True])
@both_back_ends
def test_an_infinite_weight_makes_a_nan_of_the_padding(channels_last, on_cpu, back_end):
    x, w = np.ones((1, 32, 9, 9), "f4"), np.ones((32, 1, 3, 3), "f4")
    w[..., 0, 0] = np.inf
    expected = np.full(x.shape, np.inf)
    expected[..., 0, :] = expected[..., 0] = np.nan
    y = run(x, w, x, 32, (1, 1), SAME["padding"], (1, 1), (1, 1), channels_last)[0]
    np.testing.assert_array_equal(y, expected)


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("groups", [1, 32])
@both_back_ends
def test_a_causal_convolution_is_exactly_causal(groups, channels_last, back_end):
    rng = np.random.default_rng(0)
    x, w = (
        rng.standard_normal((2, 32, 500), np.float32),
        rng.standard_normal((32, 32 // groups, 3), np.float32),
    )
    changed = np.concatenate([x[..., :301], 1e30 * x[..., 301:]], -1)

    def past(x):
        arrays = (x.swapaxes(1, 2), w.T) if channels_last else (x, w)
        y = np.asarray(
            nx.conv1d(*arrays, padding="causal", groups=groups, channels_last=channels_last)
        )
        return y[:, :301] if channels_last else y[..., :301]

    assert_identical(past(changed), past(x))


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(
    "name",
    [
        "Winograd",
        "Winograd, grouped",
        "Winograd, few tiles",
        "Winograd, 5x5",
        "Winograd, dilated",
        "stem",
        "pointwise",
        "few pixels",
        "few filters, grouped",
        "transposed",
        *FEW_CHANNELS,
    ],
)
@both_back_ends
def test_bias(name, channels_last, back_end):
    x_shape, w_shape, options = (DENSE | FEW_CHANNELS)[name]
    x, w, bias = (
        np.zeros(x_shape, np.float32),
        np.ones(w_shape, np.float32),
        np.arange(w_shape[0], dtype=np.float32),
    )
    if channels_last:
        x, w = x.transpose(0, 2, 3, 1), w.transpose(2, 3, 1, 0)
    options = {key: value for key, value in options.items() if key != "spread"}
    y = nx.conv2d(
        x, w, bias, groups=x_shape[1] // w_shape[1], channels_last=channels_last, **options
    )
    assert (np.asarray(y) == (bias if channels_last else bias[:, None, None])).all()


@pytest.mark.parametrize("dtype", FLOATS[:4], ids=str)
@both_back_ends
def test_narrow_floats_convert_and_round_once(dtype, back_end):
    """Every value, times a factor and plus a bias: the product alone would round, or overflow."""
    x = np.arange(2 ** (8 * dtype.itemsize)).astype(f"u{dtype.itemsize}").view(dtype)
    x = x[~(abs(as_numbers(x)) < 1e-30) | (as_numbers(x) == 0)]  # float32's subnormals are flushed
    factors, biases = np.array([1, 0.3, 1.75, 0.0156], dtype), np.array([0, 0, -1.5, 0], dtype)
    y = np.asarray(nx.conv1d(x[None], factors[:, None, None], biases))
    with np.errstate(all="ignore"):
        expected = (
            x.astype("f4") * factors.astype("f4")[:, None] + biases.astype("f4")[:, None]
        ).astype(dtype)
    np.testing.assert_array_equal(as_numbers(y), as_numbers(expected))


@given(st.integers(0, 2**32), st.booleans())
def test_any_dense_bfloat16_layer(seed, channels_last):
    """Some processors multiply its channels in pairs."""
    rng = np.random.default_rng(seed)
    channels, filters, groups = (int(most ** rng.uniform(0.2, 1)) for most in (80, 90, 3))
    window, stride = (tuple(rng.integers(1, most, 2).tolist()) for most in (5, 3))
    shapes = (2, groups * channels, 17, 14), (groups * filters, channels, *window)
    check(*shapes, jnp.bfloat16, channels_last, stride, **SAME)


@pytest.mark.parametrize(("groups", "channels"), [(1, 19), (1, 3), (2, 5)])
def test_an_odd_channel_is_not_paired_with_the_next_pixel_or_group(groups, channels, on_cpu):
    x = np.ones((1, 200, groups * channels), jnp.bfloat16)
    w = np.ones((1, channels, 32 * groups), jnp.bfloat16)
    x[0, 7, 0] = x[0, :, channels:] = np.inf
    y = np.asarray(nx.conv1d(x, w, groups=groups, channels_last=True), "f4")
    np.testing.assert_array_equal(y[0, :, 0], np.where(np.arange(200) == 7, np.inf, channels))
