"""Where JAX sees a GPU: its kernels must agree with the CPU's, and work in CUDA graphs."""

import jax
import numpy as np
import pytest

import numr_jax as nx
from tests.data import assert_identical, draw
from tests.ops import assert_same, every_op, gradient_of, native_ops, needs_gpu

pytestmark = needs_gpu


def on_both(function, *inputs):
    devices = (jax.devices("gpu")[0], jax.devices("cpu")[0])
    return [jax.device_get(jax.jit(function)(*jax.device_put(inputs, d))) for d in devices]


@every_op
def test_values_and_gradients(op):
    batch = op.batch(37)
    assert_same(*on_both(jax.vmap(op.ours), *batch), 1e-4)
    if op.differentiable:
        assert_same(*on_both(gradient_of(jax.vmap(op.ours), batch), *batch), 2e-3)


@native_ops
def test_inside_a_cuda_graph(op):
    """The first call records the graph, and the others replay it on new buffers."""
    options = {
        "xla_gpu_graph_min_graph_size": 1,
        "xla_gpu_enable_command_buffer": "FUSION,CUSTOM_CALL",
    }
    compiled = jax.jit(op.ours, compiler_options=options)
    for seed in range(3):
        assert_same(compiled(*op.inputs(seed)), op.stock(*op.inputs(seed)))


@pytest.mark.parametrize("shape", [(300, 45), (3, 9000), (1, 300_001)], ids=str)
@pytest.mark.parametrize("dtype", ["int8", "bfloat16", "float32", "float64"])
@pytest.mark.parametrize("distribution", ["normal", "few values", "sparse"])
def test_ties_fall_alike(shape, dtype, distribution):
    def ranks(x):
        ordered = nx.sort(x)
        found = nx.searchsorted(ordered, x), nx.flatnonzero(x, size=999), nx.count_unique(x)
        return ordered, *nx.sort_with_indices(x, descending=True), *nx.top_k(x, 7), *found

    with jax.enable_x64():
        for results in zip(
            *on_both(ranks, draw(shape, np.dtype(dtype), distribution)), strict=True
        ):
            assert_identical(*results)
