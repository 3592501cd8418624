"""vmap over any axis and any subset of the arguments, nested."""

from itertools import product

import jax
import jax.numpy as jnp

from tests.ops import assert_same, compiled_text, every_op, kernel_calls


def subsets(op):
    """Each way to map some of the arguments over their first axis."""
    return [axes for axes in product((0, None), repeat=len(op.inputs())) if 0 in axes]


def mapped_inputs(op, in_axes, size):
    return [x[0] if axis is None else x for x, axis in zip(op.batch(size), in_axes, strict=True)]


@every_op
def test_any_axis(op):
    batch = op.batch(4)
    expected = jax.vmap(op.stock)(*batch)
    for axis in range(max(x.ndim for x in batch)):
        in_axes = [min(axis, x.ndim - 1) for x in batch]
        moved = [jnp.moveaxis(x, 0, at) for x, at in zip(batch, in_axes, strict=True)]
        assert_same(jax.vmap(op.ours, in_axes)(*moved), expected)


@every_op
def test_any_subset_in_one_call(op):
    for in_axes in subsets(op):
        inputs = mapped_inputs(op, in_axes, 3)
        mapped = jax.vmap(op.ours, in_axes)
        assert_same(mapped(*inputs), jax.vmap(op.stock, in_axes)(*inputs))
        assert kernel_calls(op, compiled_text(mapped, *inputs)) == 1
        assert " while(" not in compiled_text(mapped, *inputs)


@every_op
def test_nested(op):
    grid = [x.reshape(2, 3, *x.shape[1:]) for x in op.batch(6)]
    for outer, inner in zip(subsets(op), reversed(subsets(op)), strict=True):
        inputs = [
            x[0 if i is None else slice(None), 0 if j is None else slice(None)]
            for x, i, j in zip(grid, outer, inner, strict=True)
        ]
        ours, stock = (jax.vmap(jax.vmap(f, inner), outer) for f in (op.ours, op.stock))
        assert_same(ours(*inputs), stock(*inputs))


@every_op
def test_batches_of_zero_and_one(op):
    single = op.batch(1)
    expected = jax.vmap(op.stock)(*single)
    assert_same(jax.vmap(op.ours)(*single), expected)
    assert_same(
        jax.vmap(op.ours)(*(x[:0] for x in single)), jax.tree.map(lambda y: y[:0], expected)
    )
