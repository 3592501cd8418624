"""Calls that compete for XLA's threads finish, and give the bits that a lone call gives."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import jax.numpy as jnp
import pytest

import numr_jax as nx
from tests.data import assert_identical, draw
from tests.ops import ON_GPU
from tests.processes import linux_only, run_script

CHANNELS = 4 if ON_GPU else 16  # more would go to cuDNN, whose gradients vary from run to run
# Each is large enough to be shared among threads.
CALLS = {
    "sort": nx.sort_with_indices,
    "top_k": partial(nx.top_k, k=50),
    "searchsorted": lambda x: nx.searchsorted(jnp.linspace(-3, 3, 1000), x),
    "unique": partial(nx.unique, return_inverse=True, size=100),
    "nonzero": lambda x: nx.nonzero(x > 0, size=1000),
    "bincount": lambda x: nx.bincount((9 * x).astype(int), x, length=30),
    "where": lambda x: nx.where(x > 0, x, 0),
    "conv": lambda x: jax.grad(lambda *xs: (nx.conv2d(*xs) ** 2).sum(), (0, 1))(
        x.reshape(-1, CHANNELS, 64, 64), x[: 9 * CHANNELS**2].reshape(CHANNELS, CHANNELS, 3, 3)
    ),
    "depthwise": lambda x: nx.depthwise_conv2d(x.reshape(64, 64, 64), x[:576].reshape(64, 1, 3, 3)),
    "batched solver": lambda x: nx.inv(x.reshape(-1, 8, 8)),
    "large solver": lambda x: nx.lu_factor(x.reshape(512, 512)),
}
every_call = pytest.mark.parametrize("name", CALLS)


def inputs(count):
    return [jnp.array(draw((2**18,), "float32", seed=seed)) for seed in range(4)] * (count // 4)


def check(call, results):
    alone = [jax.jit(call)(x) for x in inputs(4)]
    jax.tree.map(assert_identical, results, alone * (len(results) // 4))


@every_call
def test_many_independent_calls_in_one_program(name):
    call = jax.jit(CALLS[name])
    check(call, jax.jit(lambda xs: list(map(call, xs)))(inputs(64)))


@every_call
def test_calls_from_many_threads(name):
    call = jax.jit(CALLS[name])
    with ThreadPoolExecutor(8) as pool:
        check(call, list(pool.map(lambda x: jax.block_until_ready(call(x)), inputs(32))))


@linux_only
def test_on_one_core():
    script = """
        from tests import test_threads as tests

        for name in ("sort", "depthwise", "large solver"):
            tests.test_many_independent_calls_in_one_program(name)
            tests.test_calls_from_many_threads(name)
        print(len(os.sched_getaffinity(0)))
    """
    pin = "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])\n"
    assert run_script(script, pin) == "1\n"
