"""Runs a program as it is and under `nx.accelerate`. The other examples import this."""

import argparse
import statistics
import timeit
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.flatten_util import ravel_pytree

import numr_jax as nx

_parser = argparse.ArgumentParser()
_parser.add_argument("--small", action="store_true", help="only check it, at a small size")
_parser.add_argument("--explain", action="store_true", help="list what is replaced")
OPTIONS = _parser.parse_args()


def _distance(*trees: Any) -> float:
    expected, actual = (np.float64(ravel_pytree(tree)[0]) for tree in trees)
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def compare(name: str, program: Callable[..., Any], *inputs: Any, tolerance: float = 0) -> Any:
    """Checks that the results agree to a relative `tolerance`, prints both times, returns one."""
    if OPTIONS.explain:
        print(nx.explain(program, *inputs))
    inputs = jax.device_put(inputs)
    compiled = jax.jit(program), jax.jit(nx.accelerate(program))
    calls = [lambda f=f: jax.block_until_ready(f(*inputs)) for f in compiled]
    results = [call() for call in calls]
    pairs = zip(*(r if isinstance(r, tuple) else [r] for r in results), strict=True)
    error = np.max([_distance(*pair) for pair in pairs])
    if not error <= tolerance:
        raise AssertionError(f"{name}: the results differ by {error:.1e}")

    stock, ours = (
        statistics.median(timeit.repeat(call, number=1, repeat=1 if OPTIONS.small else 9))
        for call in calls
    )
    print(
        f"{name}: {1e3 * stock:.2f} ms in stock JAX, {1e3 * ours:.2f} ms accelerated"
        f" ({stock / ours:.1f}x); the results differ by {error:.0e}"
    )
    return results[1]
