"""Forward, reverse and higher derivatives, against stock JAX's."""

import jax
import jax.numpy as jnp
import numpy as np

from tests.ops import assert_same, differentiable_ops, every_op, gradient_of, is_float, loss_of


def tangents_like(inputs):
    return [jnp.cos(3 * x) if is_float(x) else np.zeros(x.shape, jax.dtypes.float0) for x in inputs]


@every_op
def test_jvp(op):
    inputs = op.inputs()
    ours, stock = (jax.jvp(f, inputs, tangents_like(inputs)) for f in (op.ours, op.stock))
    assert_same(ours, stock)


@differentiable_ops
def test_grad(op):
    inputs = op.inputs()
    expected = gradient_of(op.stock, inputs)(*inputs)
    assert_same(gradient_of(op.ours, inputs)(*inputs), expected)
    assert_same(jax.jit(gradient_of(jax.checkpoint(op.ours), inputs))(*inputs), expected)


@differentiable_ops
def test_second_derivatives(op):
    inputs = op.inputs()
    ours, stock = (gradient_of(f, inputs) for f in (op.ours, op.stock))
    assert_same(*(jax.jvp(f, inputs, tangents_like(inputs)) for f in (ours, stock)), 1e-4)
    assert_same(*(gradient_of(f, inputs)(*inputs) for f in (ours, stock)), 1e-4)


@differentiable_ops
def test_with_vmap_in_either_order(op):
    batch = op.batch(3)
    assert_same(*(gradient_of(jax.vmap(f), batch)(*batch) for f in (op.ours, op.stock)))
    assert_same(*(jax.vmap(gradient_of(f, batch))(*batch) for f in (op.ours, op.stock)))


@differentiable_ops
def test_jacobians(op):
    """These map over the tangents alone."""
    inputs = op.inputs()
    position = next(i for i, x in enumerate(inputs) if is_float(x))
    expected = jax.grad(loss_of(op.stock), position)(*inputs)
    for jacobian in (jax.jacfwd, jax.jacrev):
        assert_same(jacobian(loss_of(op.ours), position)(*inputs), expected, 1e-4)


@differentiable_ops
def test_through_scan(op):
    batch = op.batch(3)
    scanned = [lambda *xs, f=f: jax.lax.map(lambda x: f(*x), xs) for f in (op.ours, op.stock)]
    assert_same(*(gradient_of(f, batch)(*batch) for f in scanned))
