"""Other platforms, and export."""

import jax
import numpy as np
import pytest
from jax import export

import numr_jax as nx
import numr_jax._kernel
from tests.ops import assert_same, compiled_text, kernel_calls, native_ops


@pytest.fixture
def without_kernels(monkeypatch):
    """Gives the CPU and the GPU the lowering that other platforms get."""
    monkeypatch.setattr(numr_jax._kernel, "NATIVE_DTYPES", frozenset())
    jax.clear_caches()
    yield
    jax.clear_caches()


@native_ops
def test_the_stock_lowering_gives_the_same_results(op, without_kernels):
    inputs, batch = op.inputs(), op.batch(2)
    assert kernel_calls(op, compiled_text(op.ours, *inputs)) == 0
    assert_same(op.ours(*inputs), op.stock(*inputs))
    in_axes = [0] + [None] * (len(inputs) - 1)
    mapped = [batch[0], *inputs[1:]]
    assert_same(jax.vmap(op.ours, in_axes)(*mapped), jax.vmap(op.stock, in_axes)(*mapped))


@pytest.mark.parametrize("solver", [nx.solve, nx.forward_sub])
@pytest.mark.parametrize("items", [1, 9])
def test_a_solver_takes_and_gives_vectors_as_they_are(solver, items, on_cpu):
    a = np.tile(2 * np.eye(5, dtype="f4"), (items, 1, 1))
    b = np.arange(5 * items, dtype="f4").reshape(items, 5)
    for function, sides in ((jax.vmap(solver), b), (solver, b[..., None])):
        assert "fusion" not in compiled_text(function, a, sides).split("ENTRY")[1]
        assert_same(function(a, sides), sides / 2)


@native_ops
def test_a_tpu_gets_no_custom_call(op):
    exported = export.export(jax.jit(op.ours), platforms=["tpu"])(*op.inputs())
    assert "@numr_" not in exported.mlir_module()


@native_ops
def test_export_with_a_symbolic_batch(op, on_cpu):
    (size,) = export.symbolic_shape("size")
    types = [jax.ShapeDtypeStruct((size, *x.shape), x.dtype) for x in op.inputs()]
    allowed = [export.DisabledSafetyCheck.custom_call(op.target)]
    exported = export.export(
        jax.jit(jax.vmap(op.ours)), platforms=["cpu"], disabled_checks=allowed
    )(*types)
    assert f"@{op.target}" in exported.mlir_module()
    batch = op.batch(3)
    assert_same(exported.call(*batch), jax.vmap(op.stock)(*batch))
