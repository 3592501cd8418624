"""Checks and times one workload in every library that is installed."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from importlib.util import find_spec
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.workload import ON_GPU, Workload, to_torch
from numr_jax._timing import median_seconds

_ROUNDS = 5  # libraries take turns, so that a drift in the machine's speed falls on all alike
_PAUSE_SECONDS = 0 if ON_GPU else 0.03  # idle threads spin for a while after a library's last call
_QUEUED = 10 if ON_GPU else 1


@dataclass(frozen=True)
class Measurement:
    workload: Workload
    ours: float
    peers: dict[str, float]
    bytes_moved: int  # the least: each input and output once

    @property
    def best_peer(self) -> str:
        return min(self.peers, key=self.peers.__getitem__)

    @property
    def ratio(self) -> float:
        return self.peers[self.best_peer] / self.ours

    @property
    def ratio_to_stock(self) -> float:
        return self.peers["JAX"] / self.ours

    @property
    def share_of_ceiling(self) -> float:
        return self.bytes_moved / self.ours / memory_ceiling()


@cache
def memory_ceiling() -> float:
    """The bytes per second that an elementwise operation on a large array reads and writes."""
    x = jax.random.bits(jax.random.key(0), (1 << 28,), np.uint32)
    return 2 * x.nbytes / median_seconds(partial(jnp.invert, x), 0.1, _QUEUED)


def measure(workload: Workload, budget: float) -> Measurement:
    inputs = workload.inputs()
    with jax.enable_x64(any(array.dtype.itemsize == 8 for array in inputs)):
        arrays = [jnp.array(array) for array in inputs]
        calls: dict[str, Callable[[], Any]] = {
            "ours": partial(jax.jit(workload.ours), *arrays),
            "JAX": partial(jax.jit(workload.stock), *arrays),
        }
        results = calls["ours"]()
        jax.tree.map(partial(_check, workload), results, calls["JAX"]())
        calls |= _other_peers(workload, inputs)
        rounds: dict[str, list[float]] = {library: [] for library in calls}
        for _ in range(_ROUNDS):
            for library, call in calls.items():
                if (
                    not rounds[library] or rounds[library][0] * _QUEUED < budget
                ):  # else one is enough
                    time.sleep(_PAUSE_SECONDS)
                    seconds = median_seconds(call, budget / _ROUNDS, _QUEUED, _waiter(library))
                    rounds[library].append(seconds)
    medians = {library: statistics.median(times) for library, times in rounds.items()}
    moved = sum(array.nbytes for array in jax.tree.leaves((arrays, results)))
    return Measurement(workload, medians.pop("ours"), medians, moved)


def _other_peers(
    workload: Workload, inputs: tuple[np.ndarray, ...]
) -> dict[str, Callable[[], Any]]:
    calls = {library: prepare() for library, prepare in workload.prepared.items()}
    if workload.numpy and all(array.dtype.kind in "biuf" for array in inputs):
        if not ON_GPU:
            calls["NumPy"] = partial(workload.numpy, *inputs)
        elif find_spec("cupy"):
            import cupy

            calls["CuPy"] = partial(
                workload.numpy, *map(cupy.asarray, inputs)
            )  # NumPy defers to it
    if workload.torch and find_spec("torch"):
        calls["PyTorch"] = partial(workload.torch, *map(to_torch, inputs))
    return calls


def _waiter(library: str) -> Callable[[Any], Any]:
    if not ON_GPU or library in ("ours", "JAX"):
        return jax.block_until_ready
    if library == "CuPy":
        import cupy

        return lambda _: cupy.cuda.Device().synchronize()
    import torch

    return lambda _: torch.cuda.synchronize()


def _check(workload: Workload, ours: jax.Array, stock: jax.Array) -> None:
    if workload.tolerance:
        ours, stock = (array.astype(float) for array in (ours, stock))
        # On a GPU, stock JAX multiplies float32 with ten bits of mantissa.
        tolerance = max(workload.tolerance, 2e-3 * ON_GPU)
        agree = jnp.linalg.norm(ours - stock) < tolerance * jnp.linalg.norm(stock)
    else:
        agree = ours.dtype == stock.dtype and jnp.array_equal(ours, stock)
    if not agree:
        raise AssertionError(f"{workload.name}: numr_jax and stock JAX disagree")
