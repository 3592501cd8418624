"""What is particular to WebGPU: which shaders run, limits, caches, threads and errors.

The convolutions' own tests, and those of each transformation, run on this back end too.
"""

import inspect
import os
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import numr_jax as nx
from numr_jax.webgpu import _device, _pieces
from numr_jax.webgpu._adapter import describe_adapter, get_device, request_adapter
from numr_jax.webgpu._lowering import WEBGPU
from tests import test_conv_kernels as convolving
from tests.data import assert_identical
from tests.ops import assert_same, compiled_text, for_back_ends, gradient_of, stock_conv
from tests.processes import linux_only, run_script
from tests.test_convolution import normal

needs_adapter = pytest.mark.webgpu
on_webgpu = for_back_ends("webgpu")
both_layouts = pytest.mark.parametrize("channels_last", [False, True])


@pytest.fixture
def dispatches(monkeypatch):
    """A record of what the device is given to run."""
    record, dispatch = [], _device.Device._dispatch

    def recording(self, encoder, what):
        record.append(what)
        dispatch(self, encoder, what)

    monkeypatch.setattr(_device.Device, "_dispatch", recording)
    return record


def shaders_in(dispatches):
    return sorted(name for d in dispatches if (name := d.shader.files[-1]) != "sum")


def check_listed(name, channels_last, **more):
    x_shape, w_shape, options = (convolving.DENSE | convolving.FEW_CHANNELS)[name]
    convolving.check(x_shape, w_shape, np.float32, channels_last, **options, **more)


@pytest.mark.parametrize("name", nx.webgpu.__all__)
def test_the_signatures_are_the_native_ones(name):
    assert inspect.signature(getattr(nx.webgpu, name)) == inspect.signature(getattr(nx, name))


@on_webgpu
@both_layouts
@pytest.mark.parametrize("name", convolving.DENSE | convolving.FEW_CHANNELS)
def test_accuracy(name, channels_last, back_end):
    check_listed(name, channels_last)


@on_webgpu
@settings(max_examples=settings().max_examples // 2)  # each compiles three shaders
@given(st.integers(0, 2**32), st.sampled_from(["float32", "float16", "bfloat16"]), st.booleans())
def test_any_geometry(back_end, seed, dtype, channels_last):
    convolving.check_random_geometry(seed, jnp.dtype(dtype), channels_last)


@on_webgpu
@pytest.mark.parametrize(
    ("name", "shaders"),
    [
        ("Winograd", ["dense"] * 3),
        ("Winograd, grouped", ["dense"] * 3),
        ("depthwise", ["depthwise", "depthwise", "depthwise_gradient"]),
    ],
)
def test_all_three_passes_run_in_shaders_and_are_exact(name, shaders, back_end, dispatches):
    check_listed(name, False, whole_numbers=True)
    assert shaders_in(dispatches) == shaders


@on_webgpu
@both_layouts
@pytest.mark.parametrize("name", ["Winograd", "transposed", "depthwise, halving", "many boxes"])
def test_a_batch_larger_than_a_binding(name, channels_last, back_end, dispatches, monkeypatch):
    capacity = {"Winograd": 2 * 83 * 22 * 31, "transposed": 19 * 18 * 42}.get(name, 7000)
    monkeypatch.setattr(get_device(), "capacity", capacity)
    check_listed(name, channels_last)
    assert len(shaders_in(dispatches)) >= 6
    assert max(dispatch.result_size for dispatch in dispatches) <= capacity


@needs_adapter
def test_a_batch_larger_than_the_smallest_real_binding():
    """WebGPU promises 128 MB, and Mesa's software driver gives no more."""
    x = np.random.default_rng(0).integers(-9, 9, (35, 1, 1 << 20), np.int8).astype("f4")
    y = nx.webgpu.conv1d(x, np.array([[[1, -2]]], "f4"), stride=64)
    np.testing.assert_array_equal(y, x[..., ::64] - 2 * x[..., 1::64])


@needs_adapter
@pytest.mark.parametrize("piece_size", [1, 250, 700])
@pytest.mark.parametrize("in_axes", [(0, 0, 0), (None, 0, None), (0, None, 0)], ids=str)
def test_mapped_weights_in_pieces(in_axes, piece_size, monkeypatch):
    """The inner map shares whatever the outer one does not, so items repeat within a piece."""
    monkeypatch.setattr(_pieces, "_PIECE_SIZE", piece_size)
    inner = [None if axis == 0 else 0 for axis in in_axes] if None in in_axes else (0, None, None)
    inputs = [
        normal(*[3] * (i == 0), *[2] * (j == 0), *shape)
        for i, j, shape in zip(in_axes, inner, [(3, 5, 7), (4, 5, 2), (4,)], strict=True)
    ]
    ours, stock = (jax.vmap(jax.vmap(f, inner), in_axes) for f in (nx.webgpu.conv1d, stock_conv))
    for of in (lambda f: f, lambda f: gradient_of(f, inputs)):
        assert_same(jax.jit(of(ours))(*inputs), jax.jit(of(stock))(*inputs))


@on_webgpu
@pytest.mark.parametrize("name", ["Winograd", "depthwise"])
def test_more_workgroups_than_a_dimension_holds(name, back_end, dispatches, monkeypatch):
    monkeypatch.setattr(get_device(), "_most_workgroups", 11)
    check_listed(name, False)
    assert any(d.workgroups > 11 and d.workgroups % 11 for d in dispatches)


@needs_adapter
def test_more_than_65535_workgroups(dispatches, monkeypatch):
    monkeypatch.setattr(_pieces, "_PIECE_SIZE", 2**25)
    x, w = np.arange(4100, dtype="f4"), np.arange(4100, dtype="f4") % 7
    y = nx.webgpu.conv1d(x[:, None, None], w[None, None], channels_last=True)
    np.testing.assert_array_equal(y[:, 0], np.outer(x, w))
    assert dispatches[0].workgroups > 65_535


@on_webgpu
@pytest.mark.parametrize(
    ("x_shape", "w_shape"),
    [((1, 1, 1, 400_003), (1, 1, 1, 400_000)), ((1, 200_000, 1, 2), (5, 200_000, 1, 1))],
)
def test_long_sums_stay_accurate(x_shape, w_shape, back_end):
    x, w = normal(*x_shape), normal(*w_shape, seed=1)
    windows = np.lib.stride_tricks.sliding_window_view(x[0, :, 0].astype("f8"), w_shape[-1], -1)
    exact = np.einsum("clk,ock->ol", windows, w[:, :, 0].astype("f8"))
    assert np.linalg.norm(nx.conv2d(x, w)[0, :, 0] - exact) < 5e-6 * np.linalg.norm(exact)


@on_webgpu
@pytest.mark.parametrize("channels", [1, 5])
@pytest.mark.parametrize(
    "options",
    [
        {"stride": (2**31 - 1, 2**28), "padding": ((0, 0), (2**28, 2**28))},
        {"spread": (1, 2**25), "stride": (1, 2**25), "dilation": (2**31 - 1, 2**26)},
        {"spread": (4, 6), "stride": (6, 4), "dilation": (1, 9), "padding": ((3, 0), (-1, 7))},
    ],
)
def test_extreme_steps(options, channels, back_end):
    shapes = (2, channels, 5, 9), (channels, channels, 1, 3)
    convolving.check(*shapes, np.float32, False, **options, whole_numbers=True)


@needs_adapter
def test_sliced_sums_repeat_to_the_bit():
    x, w = normal(6, 8, 40, 40), normal(8, 8, 3, 3)
    gradient = jax.jit(gradient_of(nx.webgpu.conv2d, [x, w]))
    jax.tree.map(assert_identical, gradient(x, w), gradient(x, w))


@needs_adapter
def test_accelerate_leaves_the_calls_on_webgpu(dispatches):
    x, w = normal(2, 3, 50), normal(4, 3, 2)
    assert_same(nx.accelerate(nx.webgpu.conv1d)(x, w), stock_conv(x, w))
    assert shaders_in(dispatches) == ["depthwise"]


@needs_adapter
def test_the_lowering_for_accelerators(monkeypatch, dispatches):
    for name in "yxw":
        monkeypatch.setattr(WEBGPU[name], "_lower_in_place", WEBGPU[name]._lower_with_copies)
    inputs = normal(2, 3, 13), normal(4, 3, 2), normal(4)
    gradient = gradient_of(nx.webgpu.conv1d, inputs)
    assert "xla_ffi_python" in compiled_text(gradient, *inputs)
    assert_same(jax.jit(gradient)(*inputs), gradient_of(stock_conv, inputs)(*inputs))
    assert len(shaders_in(dispatches)) == 3


@needs_adapter
def test_pipelines_and_buffers_are_kept_within_their_bounds(monkeypatch):
    device, x, w = get_device(), normal(2, 3, 50), normal(4, 3, 2)
    expected = nx.webgpu.conv1d(x, w).block_until_ready()
    buffers, compiled = dict(device._buffers), device._pipeline.cache_info().misses
    nx.webgpu.conv1d(x[:1], w).block_until_ready()
    assert (device._buffers, device._pipeline.cache_info().misses) == (buffers, compiled)
    assert device._pipeline.cache_info().maxsize == _device.MOST_PIPELINES

    monkeypatch.setattr(_device, "MOST_IDLE_BYTES", device.bytes_held - 1)
    assert_identical(nx.webgpu.conv1d(x, w), expected)
    assert device.bytes_held == 0
    assert_identical(nx.webgpu.conv1d(x, w), expected)


@needs_adapter
@pytest.mark.parametrize("step", ["_dispatch", "_wait_for", "_download"])
def test_a_failure_midway_leaves_the_device_usable(step, monkeypatch):
    x, w = normal(3, 3, 50), normal(4, 3, 2)
    monkeypatch.setattr(_pieces, "_PIECE_SIZE", 1)
    with monkeypatch.context() as patch:
        patch.setattr(_device.Device, step, lambda *_: 1 / 0)
        with pytest.raises(Exception, match="ZeroDivisionError"):
            nx.webgpu.conv1d(x, w).block_until_ready()
    assert_same(nx.webgpu.conv1d(x, w), stock_conv(x, w))


@needs_adapter
def test_calls_from_many_threads():
    images, w = normal(24, 2, 3, 50), normal(4, 3, 2)
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda x: np.asarray(nx.webgpu.conv1d(x, w)), images))
    assert_same(np.stack(results), jax.vmap(stock_conv, (0, None))(images, w))


@needs_adapter
def test_many_independent_calls_in_one_program_finish():
    images, w = list(normal(40, 2, 3, 3000)), normal(4, 3, 2)
    results = jax.jit(lambda images: [nx.webgpu.conv1d(x, w) for x in images])(images)
    assert_same(results, [stock_conv(x, w) for x in images])


@needs_adapter
def test_the_interpreter_exits_with_calls_under_way():
    script = """
        import threading
        jax.config.update("jax_num_cpu_devices", 2)
        halves = jax.NamedSharding(jax.make_mesh((2,), ("x",)), jax.P("x"))
        x, w = jnp.ones((2, 1, 2_000_000), device=halves), jnp.ones((1, 1, 3))
        def start(y):  # on several devices, JAX does not wait for a call
            for _ in range(6):
                y = nx.webgpu.conv1d(y, w, padding="same")
        start(x)
        threading.Thread(target=start, args=[x]).start()
        print("leaving")
    """
    assert run_script(script) == "leaving\n"


@needs_adapter
def test_float64_is_refused():
    x, w = np.ones((1, 1, 4)), np.ones((1, 1, 2))
    with jax.enable_x64():
        for call in (
            lambda: nx.webgpu.conv1d(x, w.astype("f4")),
            lambda: nx.webgpu.conv_general_dilated(x, w, (1,), "SAME"),
            lambda: nx.webgpu.conv_general_dilated(
                x.astype("f4"), w.astype("f4"), (1,), "SAME", preferred_element_type="f8"
            ),
        ):
            with pytest.raises(TypeError, match="no float64: cast the arrays to float32"):
                call()


@needs_adapter
@pytest.mark.parametrize(
    ("x_shape", "w_shape", "options", "message"),
    [
        ((4, 2**28), (1, 4, 1), {}, r"one input image, of shape \(4, 1, 268435456\).* split"),
        ((1, 2**20), (2**10, 1, 1), {}, "one output image.* binds at most"),
        ((2**15, 1), (2**15, 2**15, 1), {}, "the weights.* binds at most"),
        ((1, 9), (1, 1, 1), {"padding": 2**29, "stride": 2**29}, r"shorter than 2\*\*30"),
    ],
)
def test_what_is_too_large_is_refused_while_tracing(x_shape, w_shape, options, message):
    x, w = (jax.ShapeDtypeStruct(shape, "f4") for shape in (x_shape, w_shape))
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(lambda x, w: nx.webgpu.conv1d(x, w, **options), x, w)


FAILING_CALL = """
from numr_jax.webgpu._adapter import describe_adapter
print(describe_adapter())
try:
    nx.webgpu.conv1d(jnp.ones((1, 3)), jnp.ones((1, 1, 2)))
except Exception as error:
    print(type(error).__name__, error)
"""


def test_without_the_extra():
    script = "import sys; assert not {'wgpu', 'numr_jax.webgpu'} & set(sys.modules)\n"
    status, error = run_script(f"{script}sys.modules['wgpu'] = None{FAILING_CALL}").splitlines()
    assert status.startswith("unavailable")
    assert error.startswith("ImportError") and 'pip install ".[webgpu]"' in error


@needs_adapter
@linux_only
def test_without_an_adapter():
    drivers = ("VK_DRIVER_FILES", "VK_ICD_FILENAMES", "__EGL_VENDOR_LIBRARY_FILENAMES")
    output = run_script(FAILING_CALL, **dict.fromkeys(drivers, os.devnull))
    assert output.startswith("unavailable")
    assert "RuntimeError numr_jax.webgpu found no WebGPU adapter: install" in output


@needs_adapter
def test_the_adapter_is_named_and_a_software_one_pointed_out():
    info = request_adapter().info
    assert info["device"] in describe_adapter()
    assert ("software" in describe_adapter()) == (info["adapter_type"] == "CPU")
