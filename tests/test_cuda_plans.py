"""What the CUDA module decides while JAX lowers a call. None of it needs a GPU."""

import re
from functools import partial

import jax
import numpy as np
import pytest
from jax import export

import numr_jax as nx
from numr_jax import _cuda, _ffi_call
from numr_jax._library import CUDA_MODULE
from tests.ops import ON_GPU, native_ops
from tests.test_sharding import make_mesh

pytestmark = pytest.mark.skipif(not CUDA_MODULE, reason="needs a build with NUMR_JAX_CUDA=ON")


def lowered(function, *inputs):
    jax.clear_caches()
    return jax.jit(function).trace(*inputs).lower(lowering_platforms=("cuda",)).as_text()


def floats(*shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, dtype)


@pytest.fixture
def as_if_on_a_gpu(monkeypatch):
    monkeypatch.setattr(_cuda, "obstacle", lambda: None)
    yield
    jax.clear_caches()


@pytest.mark.skipif(ON_GPU, reason="needs a machine without a GPU")
def test_without_a_gpu_the_lowering_is_stock():
    assert _cuda.obstacle() == "JAX sees no NVIDIA GPU"
    assert "@numr_" not in lowered(nx.sort, floats(9))


@native_ops
def test_each_operation_has_a_kernel(op, as_if_on_a_gpu):
    assert f"@{op.target}(" in lowered(op.ours, *op.inputs())


@pytest.mark.parametrize(
    ("function", "inputs"),
    [
        (nx.conv2d, [floats(2, 64, 9, 9), floats(64, 64, 3, 3)]),
        (nx.solve, [floats(129, 129), floats(129)]),
        (nx.cholesky, [floats(3, 200, 200)]),
        (nx.forward_sub, [floats(200, 200), floats(200, 50)]),
        (nx.sort, [floats(*export.symbolic_shape("rows, 9"))]),
    ],
)
def test_what_is_left_to_stock_jax(function, inputs, as_if_on_a_gpu):
    jax.clear_caches()
    assert (
        "@numr_" not in export.export(jax.jit(function), platforms=["cuda"])(*inputs).mlir_module()
    )


@pytest.mark.parametrize(
    ("x", "w", "native"),
    [
        ((64, 3, 224, 224), (64, 3, 7, 7), True),
        ((64, 16, 99, 99), (16, 16, 3, 3), False),  # whole tiles of the tensor cores
        ((64, 512, 14, 14), (512, 16, 3, 3), True),  # which cuDNN would transpose
        ((64, 120, 99, 99), (3, 120, 3, 3), True),
        ((1, 120, 9, 9), (3, 120, 3, 3), False),  # too few threads for so many terms
        ((14, 71, 107, 107), (39, 71, 3, 3), True),  # cuDNN would pad the channels
        ((14, 72, 107, 107), (40, 72, 3, 3), False),
        ((14, 471, 57, 57), (439, 471, 3, 3), False),  # which costs little beside so many products
    ],
)
def test_the_boundary_with_cudnn(x, w, native, as_if_on_a_gpu):
    with jax.default_matmul_precision("default"):
        text = lowered(partial(nx.conv2d, groups=x[1] // w[1]), floats(*x), floats(*w))
    assert ("@numr_conv(" in text) == native


@pytest.mark.parametrize(("dtype", "native"), [("float32", False), ("bfloat16", True)])
def test_the_highest_precision_rules_out_tensorfloat(dtype, native, as_if_on_a_gpu):
    inputs = floats(14, 21, 107, 107, dtype=dtype), floats(39, 21, 3, 3, dtype=dtype)
    with jax.default_matmul_precision("highest"):
        assert ("@numr_conv(" in lowered(nx.conv2d, *inputs)) == native


@pytest.mark.parametrize("images", [4, 64])
def test_a_sharded_batch_stays_on_the_tensor_cores(images, as_if_on_a_gpu):
    mesh = make_mesh(jax.sharding.AxisType.Auto)
    x = jax.ShapeDtypeStruct(
        (images, 21, 256, 256), "f4", sharding=jax.NamedSharding(mesh, jax.P("x"))
    )
    passes = jax.value_and_grad(lambda x, w: nx.conv2d(x, w).sum(), (0, 1))
    with jax.default_matmul_precision("default"):
        assert lowered(passes, x, floats(27, 21, 3, 3)).count("@numr_conv") == 3


def test_each_name_for_full_precision_reaches_cudnn(as_if_on_a_gpu):
    with jax.default_matmul_precision("F32_F32_F32"):
        assert "HIGHEST" in lowered(nx.conv2d, floats(2, 64, 9, 9), floats(64, 64, 3, 3))


def test_a_dense_1d_layer_is_the_operation_that_lax_emits(as_if_on_a_gpu):
    ours, stock = (
        re.search(r"dim_numbers.*->.*", lowered(f, floats(22, 24, 5662), floats(128, 24, 3)))[0]
        for f in (nx.conv1d, lambda x, w: jax.lax.conv(x, w, (1,), "VALID"))
    )
    assert ours.split("->")[0] == stock.split("->")[0]


@pytest.mark.parametrize("rank", [1, 2])
def test_a_dense_layers_bias_is_added_in_its_own_shape(rank, as_if_on_a_gpu):
    inputs = floats(2, 24, *[50] * rank), floats(128, 24, *[3] * rank), floats(128)
    text = lowered(nx.conv1d if rank == 1 else nx.conv2d, *inputs)
    shape = re.search(r"stablehlo.convolution.*-> (.*)", text)[1]
    assert re.search(r"stablehlo.add .* : (.*)", text)[1] == shape


def test_a_dilated_weight_gradient_is_one_that_cudnn_knows(as_if_on_a_gpu):
    gradient = jax.grad(lambda x, w: nx.conv2d(x, w, dilation=3, channels_last=True).sum(), 1)
    text = lowered(gradient, floats(2, 40, 40, 32), floats(3, 3, 32, 64))
    assert re.findall(r"stablehlo.convolution.*?stride = \[(.*?)\]", text) == ["1, 1"]


def test_a_signal_that_cudnn_gets_wrong_is_refused(as_if_on_a_gpu):
    with pytest.raises(ValueError, match=r"axes of under 2\*\*31"):
        lowered(nx.conv1d, floats(1, 2**31), floats(1, 1, 2))


@pytest.mark.parametrize("dtype", ["int8", "float16", "float32", "float64"])
@pytest.mark.parametrize(
    ("function", "bound"),
    [
        (lambda x: nx.argsort(x, dtype="int32"), 2),
        (lambda x: nx.sort(x.reshape(-1, 4), 0), 2),
        (lambda x: nx.top_k(x, x.size // 2), 2),
        (lambda x: nx.top_k(x, x.size // 9), 2),
        (lambda x: nx.top_k(x.reshape(-1, 8), x.size // 82, axis=0), 2),  # by transposing
        (lambda x: nx.top_k(x.reshape(-1, 8), x.size // 33, axis=0)[1], 2),
        (lambda x: nx.unique(x, True, True, True, size=9), 2),
        (lambda x: nx.flatnonzero(x, size=9), 2),
        (lambda x: nx.bincount(x.astype("i4"), x, length=100_000), 2),
        (nx.count_unique, 2.1),  # two buffers and the sort's counts, with no output to borrow
    ],
)
def test_the_workspace_is_bounded(function, bound, dtype, as_if_on_a_gpu, monkeypatch):
    shares = []

    def record(target, operands, results, *rest):
        size = _cuda.workspace_per_item(target, operands, results, *rest)
        shares.append(
            size / sum(x.size * np.dtype(x.dtype).itemsize for x in (*operands, *results))
        )
        return size

    monkeypatch.setattr(_ffi_call, "workspace_per_item", record)
    with jax.enable_x64():
        lowered(function, floats(1 << 22, dtype=dtype))
    assert max(shares) <= bound
