"""The convolutions' interface: arguments, layouts, edge cases, errors and Flax."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st
from jax import lax
from jax.sharding import AxisType

import numr_jax as nx
from numr_jax._conv_geometry import Axis, Geometry, without_dilation
from tests.data import draw
from tests.ops import (
    assert_same,
    both_back_ends,
    compiled_text,
    gradient_of,
    target_calls,
)
from tests.test_sharding import make_mesh, place

PASSES = ["conv", "conv_input_gradient", "conv_weight_gradient"]


def normal(*shape, seed=0):
    return draw(shape, "float32", seed=seed) / 2


def kernels_in(text):
    """Those of the back end that is being tested."""
    prefix = "numr_webgpu" if nx.conv2d is nx.webgpu.conv2d else "numr"
    return [target_calls(f"{prefix}_{name}", text) for name in PASSES]


@pytest.mark.parametrize(
    ("padding", "pairs"),
    [
        ("VALID", [(0, 0), (0, 0)]),
        ("Same", [(1, 1), (0, 1)]),
        (2, [(2, 2), (2, 2)]),
        ((1, 2), [(1, 1), (2, 2)]),
        ([np.int64(1), [0, 3]], [(1, 1), (0, 3)]),
        (np.array([[1, 0], [2, 3]]), [(1, 0), (2, 3)]),
    ],
)
@both_back_ends
def test_forms_of_padding(padding, pairs, back_end):
    x, w = normal(1, 2, 7, 8), normal(3, 2, 3, 3)
    assert_same(
        nx.conv2d(x, w, stride=[1, 2], padding=padding),
        lax.conv_general_dilated(x, w, (1, 2), pairs),
    )


@pytest.mark.parametrize(
    ("padding", "pair"), [((1, 2), (1, 2)), ([(1, 2)], (1, 2)), ((3,), (3, 3)), ("causal", (4, 0))]
)
@both_back_ends
def test_forms_of_padding_in_one_dimension(padding, pair, back_end):
    x, w = normal(1, 2, 9), normal(3, 2, 3)
    expected = lax.conv_general_dilated(x, w, (1,), [pair], rhs_dilation=(2,))
    assert_same(nx.conv1d(x, w, padding=padding, dilation=2), expected)


@both_back_ends
def test_cropping_one_side_and_padding_the_other(back_end):
    x = normal(1, 15, 6, 8)
    y = nx.conv2d(x, np.eye(15, dtype="f4")[..., None, None], padding=(0, (-5, 1)))
    np.testing.assert_array_equal(y, np.pad(x[..., 5:], [(0, 0)] * 3 + [(0, 1)]))


@both_back_ends
def test_any_number_of_batch_axes(back_end):
    x, w = normal(2, 3, 4, 5, 6), normal(2, 4, 2, 2)
    flat = nx.conv2d(x.reshape(6, 4, 5, 6), w)
    assert_same(nx.conv2d(x, w), flat.reshape(2, 3, 2, 4, 5))
    assert_same(nx.conv2d(x[1, 2], w), flat[5])
    expected = gradient_of(nx.conv2d, [x, w])(x.reshape(6, 4, 5, 6), w)[1]
    assert_same(gradient_of(nx.conv2d, [x, w])(x, w)[1], expected)


@pytest.mark.parametrize(
    ("x_shape", "w_shape", "padding", "y_shape"),
    [
        ((0, 2, 5), (3, 2, 2), 0, (0, 3, 4)),
        ((1, 2, 2), (3, 2, 4), 0, (1, 3, 0)),
        ((1, 2, 2), (3, 2, 1), -2, (1, 3, 0)),
        ((1, 2, 5), (0, 2, 2), 0, (1, 0, 4)),
        ((1, 0, 5), (3, 0, 2), 0, (1, 3, 4)),
        ((1, 2, 0), (3, 2, 2), 2, (1, 3, 3)),
    ],
)
@both_back_ends
def test_empty_arrays(x_shape, w_shape, padding, y_shape, back_end):
    x, w, bias = jnp.ones(x_shape), jnp.ones(w_shape), jnp.full(w_shape[:1], 7.0)
    y, pull_back = jax.vjp(lambda x, w: nx.conv1d(x, w, bias, padding=padding), x, w)
    assert_same((y, *pull_back(y)), (jnp.full(y_shape, 7, "f4"), 0 * x, 0 * w))


@pytest.mark.parametrize(
    ("x_dtype", "w_dtype", "result", "native"),
    [
        ("bfloat16", "float32", "float32", True),
        ("int32", "float16", "float16", True),
        ("int8", "int32", "int32", False),
        ("complex64", "float32", "complex64", False),
    ],
)
@both_back_ends
def test_mixed_dtypes_promote(x_dtype, w_dtype, result, native, back_end, on_cpu):
    arrays = jnp.array([[1, 2, 3]], x_dtype), jnp.array([[[1, 2]]], w_dtype), jnp.array([1], "int8")
    y = nx.conv1d(*arrays)
    assert (y.dtype, y.tolist()) == (result, [[6, 9]])
    assert kernels_in(compiled_text(nx.conv1d, *arrays))[0] == native


@both_back_ends
def test_weak_types_are_kept(back_end):
    x, w = jnp.full((1, 1, 3), 1.0), jnp.full((1, 1, 2), 2.0)
    assert nx.conv1d(x, w, w[0, 0, :1]).weak_type
    assert not nx.conv1d(x, w, np.ones(1, "f4")).weak_type
    for options in ({}, {"preferred_element_type": "float32"}):
        ours, stock = (m.conv_general_dilated(x, w, (1,), "VALID", **options) for m in (nx, lax))
        assert ours.weak_type == stock.weak_type


@pytest.mark.parametrize("dtype", ["int32", "complex64"])
def test_cropping_everything_without_a_kernel(dtype, on_cpu):
    x, w = jnp.ones((2, 2, 3), dtype), jnp.ones((3, 2, 1), dtype)
    assert_same(nx.conv1d(x, w, padding=-2), jnp.zeros((2, 3, 0), dtype))
    assert_same(nx.conv1d(x, w, padding=(-4, 2)), jnp.zeros((2, 3, 1), dtype))


GENERAL = {
    "no spatial axes": ((4, 3), (5, 3), {"window_strides": (), "padding": "VALID"}),
    "1-D": (
        (2, 9, 4),
        (3, 2, 6),
        {"dimension_numbers": ("NWC", "WIO", "NWC"), "feature_group_count": 2},
    ),
    "odd orders": ((3, 6, 2, 5), (3, 2, 4, 3), {"dimension_numbers": ("CHNW", "IWOH", "WNHC")}),
    "batch groups": ((6, 3, 5, 5), (4, 3, 2, 2), {"batch_group_count": 2}),
    "lower padding": ((1, 2, 5, 6), (3, 2, 2, 2), {"padding": "SAME_LOWER"}),
    "a pair of precisions": ((1, 2, 5), (3, 2, 2), {"precision": (lax.Precision.HIGH,) * 2}),
    "other sequences": (
        (1, 2, 5, 6),
        (3, 2, 2, 2),
        {"window_strides": range(1, 3), "padding": [(np.int32(1), 1), (0, 2)]},
    ),
    "3-D": ((1, 2, 4, 4, 4), (3, 2, 2, 2, 2), {}),
}


@pytest.mark.parametrize(("x_shape", "w_shape", "options"), GENERAL.values(), ids=GENERAL)
@both_back_ends
def test_as_in_lax(x_shape, w_shape, options, back_end):
    inputs = normal(*x_shape), normal(*w_shape)
    options = {"window_strides": [1] * (len(x_shape) - 2), "padding": "SAME"} | options
    ours, stock = (lambda *a, m=m: m.conv_general_dilated(*a, **options) for m in (nx, lax))
    assert_same(ours(*inputs), stock(*inputs))
    gradient = gradient_of(ours, inputs)
    assert_same(gradient(*inputs), gradient_of(stock, inputs)(*inputs))
    assert kernels_in(compiled_text(gradient, *inputs)) == [len(x_shape) < 5] * 3


@pytest.mark.parametrize(
    ("dtype", "preferred"), [("bfloat16", "float32"), ("float32", "float64"), ("int8", "int32")]
)
def test_preferred_element_type(dtype, preferred):
    with jax.enable_x64():
        x, w = jnp.array([[[127, 3]]], dtype), jnp.array([[[127, 1]]], dtype)
        y = nx.conv_general_dilated(x, w, (1,), "VALID", preferred_element_type=preferred)
    assert (y.dtype, y.tolist()) == (preferred, [[[16132]]])


@both_back_ends
def test_the_gradient_of_a_half_precision_bias_is_summed_widely(back_end):
    x, w = jnp.zeros((1, 1, 4096), "bfloat16"), jnp.zeros((1, 1, 1), "bfloat16")
    assert jax.grad(lambda b: nx.conv1d(x, w, b).astype("f4").sum())(w[0, 0]).tolist() == [4096]


@both_back_ends
def test_shared_weights_get_no_gradient_per_example(back_end):
    x, w = normal(77, 1, 2, 5), normal(3, 2, 2)
    gradient = jax.grad(lambda w, x: jax.vmap(nx.conv1d, (0, None))(x, w).sum())
    assert "f32[77,3,2," not in compiled_text(gradient, w, x).replace("77,1,", "77,")


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@both_back_ends
def test_data_parallel_gradients(kind, dtype, back_end):
    inputs = [jnp.asarray(a, dtype) for a in (normal(8, 6, 6, 3), normal(3, 3, 3, 4), normal(4))]
    gradient = gradient_of(lambda *a: nx.conv2d(*a, channels_last=True).astype("f4"), inputs)
    expected, mesh = gradient(*inputs), make_mesh(kind)
    sharded = place(inputs, mesh, [jax.P("x"), jax.P(), jax.P()])
    with jax.set_mesh(mesh):
        text = compiled_text(gradient, *sharded)
        assert kernels_in(text) == [1, 1, 1]
        assert "all-gather" not in text
        actual = jax.jit(gradient)(*sharded)
    widen = lambda arrays: [np.asarray(a, "f4") for a in arrays]  # noqa: E731
    assert_same(widen(actual), widen(expected), 10 * float(jnp.finfo(dtype).eps) + 1e-5)


@both_back_ends
def test_an_uneven_batch_is_not_gathered_for_the_weight_gradient(back_end):
    mesh, (x, w) = make_mesh(AxisType.Auto), (normal(7, 2, 9), normal(3, 2, 2))

    def loss(w, x):
        return jnp.sin(nx.conv1d(lax.with_sharding_constraint(jnp.sin(x), jax.P("x")), w)).sum()

    expected = jax.grad(lambda w: jnp.sin(nx.conv1d(jnp.sin(x), w)).sum())(w)
    with jax.set_mesh(mesh):
        assert "all-gather" not in compiled_text(jax.grad(loss), w, x)
        assert_same(jax.jit(jax.grad(loss))(w, x), expected)


@both_back_ends
def test_out_sharding(back_end):
    mesh, (x, w) = make_mesh(AxisType.Explicit), (normal(4, 4, 6), normal(8, 4, 2))
    with jax.set_mesh(mesh):
        sharded = place([x, w], mesh, [jax.P("x"), jax.P("x")])
        y = nx.conv_general_dilated(*sharded, (1,), "SAME", out_sharding=jax.P(None, "x"))
    assert jax.typeof(y).sharding.spec == jax.P(None, "x", None)
    assert_same(y, lax.conv_general_dilated(x, w, (1,), "SAME"))


LAYERS = [
    {"kernel_size": (3, 3)},
    {"kernel_size": (3, 3), "feature_group_count": 16, "strides": 2, "padding": "CIRCULAR"},
    {"kernel_size": (2, 2), "input_dilation": 2, "padding": 1},
]


def check_training(make_model):
    """`make_model(hook)` gives parameters and a function of them and the images."""
    x = normal(4, 12, 12, 16)
    trained = []
    for hook in (nx.conv_general_dilated, lax.conv_general_dilated):
        parameters, apply = make_model(hook)
        step = jax.jit(jax.value_and_grad(lambda p, apply=apply: jnp.mean((apply(p, x) - 1) ** 2)))
        assert all(kernels_in(compiled_text(step, parameters))) == (hook is nx.conv_general_dilated)
        history = []
        for _ in range(3):
            history.append(step(parameters))
            parameters = jax.tree.map(lambda p, g: p - 0.5 * g, parameters, history[-1][1])
        assert history[-1][0] < history[0][0]
        trained.append(jax.tree.leaves(history))
    assert_same(*trained)


@both_back_ends
def test_flax_linen_trains_through_the_hook(on_cpu, back_end):
    def make_model(hook):
        model = nn.Sequential([nn.Conv(16, **layer, conv_general_dilated=hook) for layer in LAYERS])
        return model.init(jax.random.key(0), normal(1, 12, 12, 16)), model.apply

    check_training(make_model)


def test_flax_nnx_trains_through_the_hook(on_cpu):
    def make_model(hook):
        rngs = nnx.Rngs(0)
        layers = (
            nnx.Conv(16, 16, **layer, conv_general_dilated=hook, rngs=rngs) for layer in LAYERS
        )
        graph, state = nnx.split(nnx.Sequential(*layers))
        return state, lambda state, x: nnx.merge(graph, state)(x)

    check_training(make_model)


X, W = np.zeros((1, 4, 5, 5), "f4"), np.zeros((6, 4, 3, 3), "f4")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nx.conv2d(X[0, 0], W), r"at least 3 axes .* \(5, 5\)"),
        (lambda: nx.conv1d(X, W), r"exactly 3.* \(6, 4, 3, 3\)"),
        (lambda: nx.conv2d(X, W, groups=3), r"groups=3 .* 4 input channels"),
        (lambda: nx.conv2d(X, W, groups=0), "groups=0"),
        (lambda: nx.conv2d(X, W, groups=2), r"w must have 2 input channels .* \(6, 4, 3, 3\)"),
        (lambda: nx.depthwise_conv2d(X, W[:4]), "w must have 1 input channels"),
        (lambda: nx.conv2d(X, W, np.zeros(4)), r"bias must have shape \(6,\); got \(4,\)"),
        (lambda: nx.conv2d(X, W, stride=(1, 0)), r"stride must be positive.* \(1, 0\)"),
        (lambda: nx.conv2d(X, W, stride=(1, 1, 1)), "stride must be an int or 2"),
        (lambda: nx.conv2d(X, W, dilation=0, padding="same"), "dilation must be positive"),
        (lambda: nx.conv2d(X, W[:, :, :0]), r"window must be positive.* \(6, 4, 0, 3\)"),
        (lambda: nx.conv2d(X, W, padding="causal"), "padding must be one of .* 'causal'"),
        (lambda: nx.conv2d(X, W, padding=(1, 2, 3)), "padding must be"),
        (lambda: nx.conv2d(X, W, padding=0.5), "padding must be"),
        (lambda: nx.conv2d(X, W, padding=2**40), "padding must be below"),
        (lambda: nx.conv_general_dilated(X, W, (0, 1), "SAME"), "stride must be positive"),
        (lambda: nx.conv_general_dilated(X, W, (1, 1), "full"), "padding must be .* 'full'"),
        (lambda: nx.conv_general_dilated(X, W[0], (1, 1), "SAME"), "equally many axes"),
        (lambda: nx.conv_general_dilated(X, W[:, :3], (1, 1), "SAME"), "feature dimension"),
    ],
)
@both_back_ends
def test_errors_name_the_cause(call, message, back_end):
    with pytest.raises(ValueError, match=message):
        call()


@both_back_ends
def test_floats_are_refused_after_a_call_with_equal_ints(back_end):
    nx.conv2d(X, W, stride=1, padding=1, dilation=1, groups=1)
    for name in ("stride", "padding", "dilation", "groups"):
        with pytest.raises((TypeError, ValueError), match=rf"{name} must be .* 1\.0"):
            nx.conv2d(X, W, **{"padding": 1, name: 1.0})


@given(st.integers(0, 2**32), st.booleans())
def test_dealing_images_out_keeps_the_weight_gradient(seed, channels_last):
    rng = np.random.default_rng(seed)
    fields = rng.integers([20, 1, 1, 1, 1, -2, -2], [40, 4, 4, 7, 3, 5, 5], (2, 7)).tolist()
    geometry = Geometry(2, 4, 6, *[channels_last] * 3, *(Axis(*axis) for axis in fields))
    x, dy = (
        rng.integers(-3, 4, (2, *s)).astype("f4") for s in (geometry.x_shape, geometry.y_shape)
    )

    def gradient(geometry, x, dy):
        weights = np.zeros(geometry.w_shape, "f4")
        return jax.vjp(lambda w: geometry.stock(x, w, "highest"), weights)[1](dy)[0]

    expected = gradient(geometry, x, dy)
    np.testing.assert_allclose(gradient(*without_dilation(geometry, x, dy)), expected, atol=0.01)
