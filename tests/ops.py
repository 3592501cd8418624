"""The table of operations that every test of a transformation runs through."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import numr_jax as nx
from tests.data import draw


@dataclass(frozen=True)
class Op:
    name: str
    target: str  # the FFI target that must run
    ours: Callable
    stock: Callable
    make_inputs: Callable  # from a seed to NumPy arrays
    differentiable: bool = True  # with respect to its floating-point inputs

    def inputs(self, seed=0):
        return [jnp.asarray(x) for x in self.make_inputs(seed)]

    def batch(self, size):
        """Inputs with a new leading axis."""
        return [jnp.stack(xs) for xs in zip(*map(self.inputs, range(size)), strict=True)]


def floats(*shape):
    return lambda seed: [draw(shape, "float32", seed=seed)]


def like(ours, stock, target, make_inputs, differentiable=True, **options):
    """A function that JAX has too, with the same options."""
    name = " ".join([ours.__name__, *(f"{key}={value}" for key, value in options.items())])
    ours, stock = partial(ours, **options), partial(stock, **options)
    return Op(name, target, ours, stock, make_inputs, differentiable)


def stock_sort_with_indices(a, **options):
    return jnp.sort(a, **options), jnp.argsort(a, **options)


def stock_top_k(a, k, axis=-1, mode="largest"):
    sign = 1 if mode == "largest" else -1
    values, indices = jax.lax.top_k(sign * a, k, axis=axis)
    return sign * values, indices


OPS = [
    like(nx.sort, jnp.sort, "numr_sort", floats(3, 21)),
    like(nx.sort, jnp.sort, "numr_sort", floats(5, 3, 2), axis=0, descending=True),
    like(nx.sort, jnp.sort, "numr_sort", floats(4, 5), axis=None),
    like(nx.argsort, jnp.argsort, "numr_sort", floats(3, 9, 2), False, axis=1, descending=True),
    like(nx.sort_with_indices, stock_sort_with_indices, "numr_sort", floats(150)),
    like(nx.top_k, stock_top_k, "numr_top_k", floats(2, 500), k=4),
    like(nx.top_k, stock_top_k, "numr_top_k", floats(9, 3), k=2, axis=0, mode="smallest"),
]


def for_ops(ops):
    return pytest.mark.parametrize("op", ops, ids=lambda op: op.name)


every_op = for_ops(OPS)
differentiable_ops = for_ops([op for op in OPS if op.differentiable])


def is_float(x):
    return jnp.issubdtype(x.dtype, jnp.floating)


def loss_of(function):
    """A scalar function that weighs each floating-point result differently, and is not linear."""

    def loss(*inputs):
        results = filter(is_float, jax.tree.leaves(function(*inputs)))
        return sum(
            jnp.sum(jnp.sin(y) * np.cos(np.arange(y.size)).reshape(y.shape)) for y in results
        )

    return loss


def gradient_of(function, inputs):
    return jax.grad(loss_of(function), [i for i, x in enumerate(inputs) if is_float(x)])


def assert_same(actual, expected, tolerance=1e-5):
    """The same structure, shapes and dtypes. Floats may differ by rounding."""

    def check(a, b):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        if is_float(a):
            np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance)
        else:
            np.testing.assert_array_equal(a, b)

    jax.tree.map(check, actual, expected)


def compiled_text(function, *inputs):
    return jax.jit(function).lower(*inputs).compile().as_text()


def kernel_calls(op, text):
    return text.count(f'custom_call_target="{op.target}"')
