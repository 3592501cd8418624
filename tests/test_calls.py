"""Plain calls: eager, jitted and in control flow, on every kind of input."""

import re

import jax
import numpy as np
import pytest

from tests.ops import OPS, assert_same, compiled_text, every_op, for_ops, kernel_calls


@every_op
@pytest.mark.parametrize("x64", [False, True])
def test_eager_and_jitted(op, x64):
    with jax.enable_x64(x64):
        inputs = op.inputs()
        expected = op.stock(*inputs)
        assert_same(op.ours(*inputs), expected)
        assert_same(jax.jit(op.ours)(*inputs), expected)


@every_op
def test_runs_the_native_kernel(op):
    assert kernel_calls(op, compiled_text(op.ours, *op.inputs())) == 1


@every_op
def test_with_jit_disabled(op):
    expected = op.stock(*op.inputs())
    with jax.disable_jit():
        assert_same(op.ours(*op.make_inputs(0)), expected)


@every_op
def test_inside_scan(op):
    batch = op.batch(3)
    _, results = jax.lax.scan(lambda _, inputs: (None, op.ours(*inputs)), None, batch)
    assert_same(results, jax.vmap(op.stock)(*batch))


@every_op
def test_numpy_inputs_in_any_layout(op):
    def strided_and_read_only(x):
        view = np.flip(np.stack([np.flip(x)] * 2).copy(order="F"))[0, ...]
        view.flags.writeable = False
        return view

    inputs = op.make_inputs(0)
    assert_same(op.ours(*map(strided_and_read_only, inputs)), op.stock(*op.inputs()))


@every_op
def test_inputs_are_not_modified(op):
    inputs = op.inputs()
    jax.block_until_ready(op.ours(*inputs))
    assert_same(inputs, op.inputs(), tolerance=0)


# jax.scipy.linalg takes lists, and so do its counterparts.
@for_ops([op for op in OPS if not re.search("sorter|_sub|triangular|lu_", op.name)])
def test_lists_are_refused(op):
    first, *rest = op.make_inputs(0)
    with pytest.raises(TypeError, match="must be an array or a scalar; got list"):
        op.ours([first, first], *rest)
