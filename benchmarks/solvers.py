"""Workloads of the batched and large solver families."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import jax.scipy.linalg
import numpy as np
import scipy.linalg

import numr_jax as nx
from benchmarks.workload import ON_GPU, SCALE_BITS, Workload, describe, draw


def _torch() -> Any:
    import torch

    return torch.linalg


def _stock_forward_sub(a: jax.Array, b: jax.Array) -> jax.Array:
    return jax.scipy.linalg.solve_triangular(a, b, lower=True)


# Each in numr_jax, stock JAX, NumPy or SciPy, and PyTorch.
_OPERATIONS: dict[str, tuple[Callable[..., Any], ...]] = {
    "solve": (nx.solve, jnp.linalg.solve, np.linalg.solve, lambda a, b: _torch().solve_ex(a, b)),
    "inv": (nx.inv, jnp.linalg.inv, np.linalg.inv, lambda a: _torch().inv_ex(a)),
    "det": (nx.det, jnp.linalg.det, np.linalg.det, lambda a: _torch().det(a)),
    "cholesky": (
        nx.cholesky,
        jnp.linalg.cholesky,
        np.linalg.cholesky,
        lambda a: _torch().cholesky_ex(a),
    ),
    "forward_sub": (
        nx.forward_sub,
        _stock_forward_sub,
        lambda a, b: scipy.linalg.solve_triangular(a, b, lower=True, check_finite=False),
        lambda a, b: _torch().solve_triangular(a, b, upper=False),
    ),
}


def solver(
    operation: str, batch: int, n: int, dtype: str, sides: int = 1, gradient: bool = False
) -> Workload:
    """A batch of 0 stands for no batch axis. A gradient is raced against stock JAX's alone."""
    shape = (batch,) * (batch > 0) + (n, n)
    has_b = operation in ("solve", "forward_sub")

    def inputs() -> tuple[np.ndarray, ...]:
        a = draw(shape, "float64") / (6 * np.sqrt(n)) + np.eye(n)
        if operation == "cholesky":
            a = (a + a.mT) / 2
        elif operation != "forward_sub":  # every matrix then needs its own pivots
            order = np.argsort(draw(shape[:-1], "float64", seed=2))
            a = np.take_along_axis(a, order[..., None], -2)
        return (a.astype(dtype), *[draw((*shape[:-1], sides), dtype, seed=1)] * has_b)

    def differentiated(function: Callable[..., Any]) -> Callable[..., Any]:
        return jax.grad(lambda *arrays: (function(*arrays) ** 2).sum(), tuple(range(1 + has_b)))

    ours, stock, numpy, torch = _OPERATIONS[operation]
    return Workload(
        ("batched" if batch else "large") + (" solver gradients" if gradient else " solvers"),
        describe("grad of " * gradient + operation, shape, dtype, f"rhs={sides}" * (sides > 1)),
        inputs,
        ours=differentiated(ours) if gradient else ours,
        stock=differentiated(stock) if gradient else stock,
        # SciPy loops over a batch, and does not defer to CuPy.
        numpy=None if gradient or ((batch or ON_GPU) and operation == "forward_sub") else numpy,
        torch=None if gradient else torch,
        tolerance=1e3 * float(np.finfo(dtype).eps),
    )


WORKLOADS = [
    solver("solve", 100_000, 3, "float32"),
    solver("solve", 20_000, 8, "float32"),
    solver("solve", 2000, 32, "float64"),
    solver("det", 100_000, 4, "float32"),
    solver("det", 4096, 16, "float32"),
    solver("forward_sub", 20_000, 12, "float32"),
    solver("solve", 20_000, 8, "float32", gradient=True),
    solver("det", 100_000, 4, "float32", gradient=True),
    solver("cholesky", 20_000, 6, "float32", gradient=True),
    solver("solve", 0, 128, "float64"),
    solver("solve", 0, 1024, "float64"),
    solver("forward_sub", 0, 4096, "float32"),
    solver("forward_sub", 0, 1024, "float32", sides=256),
]


GPU_WORKLOADS = [
    solver("solve", 1 << 20, 3, "float32"),
    solver("solve", 262144, 8, "float32"),
    solver("solve", 16384, 32, "float64"),
    solver("det", 1 << 20, 4, "float32"),
    solver("forward_sub", 262144, 12, "float32"),
    solver("solve", 0, 4096, "float32"),
    solver("forward_sub", 0, 16384, "float32"),
]


def _random(rng: np.random.Generator, n: int, batch: int) -> Workload:
    operation, dtype = str(rng.choice(list(_OPERATIONS))), str(rng.choice(["float32", "float64"]))
    sides = int(n ** rng.random()) if rng.random() < 0.4 else 1
    sides = sides if operation in ("solve", "forward_sub") else 1
    return solver(operation, batch, n, dtype, sides, gradient=rng.random() < 0.15)


def random_batched(rng: np.random.Generator) -> Workload:
    n = int(2 ** rng.uniform(1, 6))
    return _random(rng, n, int(2 ** (rng.uniform(17, 21) + SCALE_BITS)) // n**2)


def random_large(rng: np.random.Generator) -> Workload:
    return _random(rng, int(2 ** rng.uniform(6, 10.5 + SCALE_BITS / 2)), 0)


RANDOM = [random_batched, random_large]
