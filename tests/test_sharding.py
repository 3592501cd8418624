"""Four devices: automatic and explicit meshes, and shard_map."""

from functools import partial

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding

import numr_jax as nx
from tests.data import draw
from tests.ops import OPS, assert_same, compiled_text, every_op, for_ops, gradient_of, kernel_calls
from tests.test_batching import mapped_inputs, subsets

P = jax.P


def make_mesh(kind, shape=(4,)):
    names = ("x", "y")[: len(shape)]
    return jax.make_mesh(shape, names, (kind,) * len(shape), devices=jax.devices("cpu"))


def place(inputs, mesh, specs):
    return [jax.device_put(x, NamedSharding(mesh, s)) for x, s in zip(inputs, specs, strict=True)]


def check_never_gathered(op, ours, stock, inputs, mesh, specs):
    expected = stock(*inputs)
    expected_gradient = gradient_of(stock, inputs)(*inputs) if op.differentiable else None
    sharded = place(inputs, mesh, specs)
    with jax.set_mesh(mesh):
        text = compiled_text(ours, *sharded)
        assert kernel_calls(op, text) == 1
        assert "all-gather" not in text
        assert_same(jax.jit(ours)(*sharded), expected)
        if op.differentiable:
            gradient = jax.jit(gradient_of(ours, inputs))
            assert "all-gather" not in compiled_text(gradient, *sharded)
            assert_same(gradient(*sharded), expected_gradient, 1e-4)


@every_op
@pytest.mark.parametrize("kind", ["auto", "explicit", "shard_map"])
def test_sharded_batch(op, kind):
    mesh = make_mesh(AxisType.Explicit if kind == "explicit" else AxisType.Auto)
    for in_axes in subsets(op):
        specs = tuple(P() if axis is None else P("x") for axis in in_axes)
        ours = jax.vmap(op.ours, in_axes)
        if kind == "shard_map":
            ours = jax.shard_map(ours, mesh=mesh, in_specs=specs, out_specs=P("x"))
        inputs = mapped_inputs(op, in_axes, 8)
        check_never_gathered(op, ours, jax.vmap(op.stock, in_axes), inputs, mesh, specs)


@every_op
@pytest.mark.parametrize("size", [3, 10])
def test_a_batch_that_the_devices_do_not_divide(op, size):
    mesh = make_mesh(AxisType.Auto)
    for in_axes in subsets(op):
        specs = [P() if axis is None else P("x") for axis in in_axes]

        def sliced(function, *inputs, in_axes=in_axes):
            parts = [
                x if axis is None else x[-size:] for x, axis in zip(inputs, in_axes, strict=True)
            ]
            return jax.vmap(function, in_axes)(*parts)

        inputs = mapped_inputs(op, in_axes, 12)
        ours, stock = partial(sliced, op.ours), partial(sliced, op.stock)
        if op.differentiable:
            ours, stock = (gradient_of(f, inputs) for f in (ours, stock))
        assert_same(jax.jit(ours)(*place(inputs, mesh, specs)), stock(*inputs), 1e-4)


@for_ops([op for op in OPS if len(op.make_inputs(0)) > 1])
def test_only_the_last_argument_is_sharded(op):
    batch = op.batch(8)
    specs = [P()] * (len(batch) - 1) + [P("x")]
    ours, sharded = jax.vmap(op.ours), place(batch, make_mesh(AxisType.Auto), specs)
    assert "all-gather" not in compiled_text(ours, *sharded)
    assert_same(jax.jit(ours)(*sharded), jax.vmap(op.stock)(*batch))


def test_where_with_a_mask_per_row_on_an_explicit_mesh():
    mesh = make_mesh(AxisType.Explicit, (2, 2))
    mask, x = place([np.arange(4) % 2, np.ones((4, 4), "f4")], mesh, [P("x"), P("x", "y")])
    with jax.set_mesh(mesh):
        gradient = jax.grad(lambda x: jax.vmap(lambda m, row: nx.where(m, row, 0))(mask, x).sum())(
            x
        )
        assert np.asarray(gradient)[:, 0].tolist() == [0, 1, 0, 1]
        assert jax.vmap(lambda n: nx.unravel_index(3, (n + 1, 2))[0])(mask).tolist() == [0, 1, 0, 1]
        with pytest.raises(ValueError, match="sharded in conflicting ways"):
            nx.where(mask, x, 0)


@every_op
def test_two_sharded_batch_axes(op):
    """The first argument is shared along the inner one, if there are others."""
    grid = [x.reshape(4, 6, *x.shape[1:]) for x in op.batch(24)]
    specs, inner = [P("x", "y")] * len(grid), [0] * len(grid)
    if len(grid) > 1:
        grid[0], specs[0], inner[0] = grid[0][:, 0], P("x"), None
    ours, stock = (jax.vmap(jax.vmap(f, inner)) for f in (op.ours, op.stock))
    check_never_gathered(op, ours, stock, grid, make_mesh(AxisType.Auto, (2, 2)), specs)


@every_op
def test_any_axis_may_be_sharded_on_an_automatic_mesh(op):
    mesh, inputs = make_mesh(AxisType.Auto), op.inputs()
    expected = op.stock(*inputs)
    for axis in range(max(x.ndim for x in inputs)):

        def constrained(*inputs, axis=axis):
            specs = [P(*[None] * axis, "x") if x.ndim > axis else P() for x in inputs]
            shardings = tuple(NamedSharding(mesh, spec) for spec in specs)
            return op.ours(*jax.lax.with_sharding_constraint(inputs, shardings))

        assert_same(jax.jit(constrained)(*place(inputs, mesh, [P()] * len(inputs))), expected)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_sharded_trailing_axis_is_not_gathered(kind):
    x = draw((5, 8), "float32")
    (sharded,) = place([x], make_mesh(kind), [P(None, "x")])
    assert "all-gather" not in compiled_text(lambda x: nx.sort(x, 0), sharded)
    result = nx.sort(sharded, 0)
    assert result.sharding.is_equivalent_to(sharded.sharding, 2)
    np.testing.assert_array_equal(result, np.sort(x, 0))


@pytest.mark.parametrize(
    ("ours", "stock"),
    [(nx.sort, jax.numpy.sort), (lambda x: nx.top_k(x, 2), lambda x: tuple(jax.lax.top_k(x, 2)))],
)
def test_an_explicitly_sharded_working_axis_is_treated_as_jax_treats_it(ours, stock):
    mesh = make_mesh(AxisType.Explicit)
    (x,) = place([draw((3, 8), "float32")], mesh, [P(None, "x")])
    with jax.set_mesh(mesh):
        try:
            expected = stock(x)
        except Exception as error:
            with pytest.raises(type(error), match="unsharded"):
                ours(x)
        else:
            assert_same(ours(x), expected)


@pytest.mark.parametrize("kind", ["auto", "explicit", "shard_map"])
def test_mapped_hessians_of_det_where_one_shard_is_singular(kind):
    a = draw((4, 5, 5), "float32")
    a[2, :, 0] = 0
    expected = np.stack([jax.hessian(nx.det)(matrix) for matrix in a])
    mesh = make_mesh(AxisType.Explicit if kind == "explicit" else AxisType.Auto)
    hessians = jax.vmap(jax.hessian(nx.det))
    if kind == "shard_map":
        hessians = jax.shard_map(hessians, mesh=mesh, in_specs=P("x"), out_specs=P("x"))
    (sharded,) = place([a], mesh, [P("x")])
    with jax.set_mesh(mesh):
        np.testing.assert_allclose(jax.jit(hessians)(sharded), expected, atol=1e-3)
