"""The function that accelerate returns: its arguments, state, effects and tracing."""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import export

import numr_jax as nx
from tests.data import draw
from tests.ops import assert_same
from tests.test_accelerate import targets


def test_what_is_not_an_array_stays_static():
    @dataclass
    class Options:  # it cannot be hashed
        k: int

    def function(data, options, mode, *, scale):
        values = jnp.sort(data["x"])[: options.k] * scale
        return {"values": values if mode == "plain" else -values, "mode": mode, "none": None}

    accelerated, data, options = nx.accelerate(function), {"x": np.arange(50, 0, -1)}, Options(2)
    assert accelerated.__name__ == "function"
    result = accelerated(data, options, "plain", scale=1)
    assert (result["values"].tolist(), result["mode"], result["none"]) == ([1, 2], "plain", None)
    options.k = 1
    assert accelerated(data, options, "other", scale=1)["values"].tolist() == [-1]
    scaled = nx.accelerate(lambda x, scale: x * scale)
    assert [scaled(data["x"], scale).dtype.kind for scale in (1, 1.0)] == ["i", "f"]


def test_static_arguments_are_told_apart():
    class Scale:
        factor = 1.0

    scaled, scale = nx.accelerate(lambda x, scale: x * scale.factor), Scale()
    for scale.factor in (2.0, 3.0):
        assert scaled(jnp.ones(()), scale) == scale.factor
    divide = nx.accelerate(jnp.divide)
    assert [divide(jnp.ones(()), zero) for zero in (0.0, -0.0)] == [np.inf, -np.inf]


def test_a_counter_in_the_state_does_not_compile_every_step():
    traces = []

    @nx.accelerate
    def step(state, rate):
        traces.append(None)
        return {**state, "x": state["x"] * rate, "step": state["step"] + 1}, "done"

    state = {"x": jnp.ones(2), "step": 0, "size": 7}
    for rate in np.float32([1, 2, 3, 4, 5]):
        state, _ = step(state, rate)
    assert (len(traces), state["step"], state["x"][0], type(state["size"])) == (2, 5, 120, int)


def test_nnx_objects_keep_their_changes():
    def step(model, x):
        gradients = nnx.grad(lambda model: (model(x) ** 2).mean())(model)
        parameters = nnx.state(model, nnx.Param)
        nnx.update(model, jax.tree.map(lambda p, g: p - 0.1 * g, parameters, gradients))
        return model(x).sum()

    def train(step):
        rngs = nnx.Rngs(0)
        tied = nnx.Conv(8, 8, (3, 3), feature_group_count=8, rngs=rngs)
        model = nnx.Sequential(tied, nnx.Dropout(0.5, rngs=rngs), nnx.BatchNorm(8, rngs=rngs), tied)
        return [step(model, draw((2, 9, 9, 8), "float32")) for _ in range(3)]

    expected = train(nnx.jit(step))
    for wrapped in (
        nx.accelerate(step),
        nx.accelerate(nnx.jit(step)),
        nnx.jit(nx.accelerate(step)),
    ):
        assert_same(train(wrapped), expected, 1e-3)


def test_nnx_objects_keep_changes_to_their_structure():
    class Recorder(nnx.Module):
        def __init__(self):
            self.calls, self.seen = 0, nnx.Variable(())
            self.dropout = nnx.Dropout(0.5)

    def record(model, x):
        model.seen.set_value((*model.seen.get_value(), x))

    def rearrange(model, x):
        model.calls += 1
        model.last = nnx.Variable(x)
        model.eval()

    model = Recorder()
    for function in map(nx.accelerate, (record, rearrange)):
        for x in jnp.arange(3.0):
            function(model, x)
    assert model.seen.get_value() == (0, 1, 2)
    assert (model.calls, model.last[...], model.dropout.deterministic) == (3, 2, True)


def test_returned_nnx_objects_are_the_originals():
    @nx.accelerate
    def double(model):
        model.layers[0].kernel[...] *= 2
        return {"model": model, "new": nnx.Sequential(model.layers[0], model.layers[0])}

    tied = nnx.Linear(2, 2, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    model = nnx.Sequential(tied, tied)
    for expected in (2, 4):  # the second call is not traced
        result = double(model)
        assert result["model"] is model
        assert all(layer is tied for layer in (*model.layers, *result["new"].layers))
        assert (tied.kernel[...] == expected).all()


def test_an_unchanged_nnx_object_may_come_from_outside_a_trace():
    model, x = nnx.Linear(2, 2, rngs=nnx.Rngs(0)), jnp.ones(2)
    apply = nx.accelerate(lambda model, x: model(x).sum())
    assert_same(jax.grad(lambda x: apply(model, x))(x), model.kernel[...].sum(1), 1e-6)
    assert not isinstance(model.kernel[...], jax.core.Tracer)


def test_arrays_in_a_result_that_is_no_pytree_are_refused():
    @dataclass(slots=True)
    class Result:
        values: list

    with pytest.raises(TypeError, match="holds arrays in a Result, which is not a pytree"):
        nx.accelerate(lambda x: Result([jnp.sort(x)]))(jnp.ones(99))
    assert nx.accelerate(lambda x: (x, Result([x.size])))(jnp.ones(99))[1] == Result([99])


def test_it_traces_once_and_changes_nothing_else():
    traces = []

    @jax.jit
    def function(x):
        traces.append(x.shape)
        return jnp.sort(x)

    accelerated, x = nx.accelerate(function), jnp.zeros(99)
    for _ in range(3):
        accelerated(x)
    assert traces == [(99,)]
    assert not targets(function, x)
    assert not hasattr(accelerated, "lower")
    with jax.disable_jit():
        assert_same(accelerated(x), x)


def test_effects_happen_in_order():
    seen = []

    def function(x, total):
        for row in x:
            jax.debug.callback(
                lambda least: seen.append(int(least)), jnp.sort(row)[0], ordered=True
            )
            total[...] += jnp.sort(row)[-1]

    total = jax.new_ref(jnp.float32(0))
    nx.accelerate(function)(jnp.arange(150.0).reshape(3, 50), total)
    jax.effects_barrier()
    assert (seen, total[...]) == ([0, 50, 100], 49 + 99 + 149)


def test_weak_types_and_closures_are_kept():
    def outer(scale):
        return nx.accelerate(lambda x: jnp.sort(x * scale))(jnp.arange(50.0)).sum()

    assert jax.grad(outer)(2.0) == 1225
    assert nx.accelerate(jnp.sort)(jnp.full(50, 1.0)).weak_type


def test_export_with_a_symbolic_batch(on_cpu):
    rows = jax.ShapeDtypeStruct(export.symbolic_shape("batch, 100"), "float32")
    allowed = [export.DisabledSafetyCheck.custom_call("numr_sort")]
    function = jax.jit(nx.accelerate(partial(jnp.median, axis=1)))
    exported = export.export(function, platforms=["cpu"], disabled_checks=allowed)(rows)
    assert "@numr_sort" in exported.mlir_module()
    x = draw((3, 100), "float32")
    assert_same(exported.call(x), jnp.median(x, 1))


def test_only_functions_are_taken():
    with pytest.raises(TypeError, match="fun must be callable; got int"):
        nx.accelerate(3)
