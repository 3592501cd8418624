"""Checks and times one workload in every library that is installed."""

import statistics
import time
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.workload import Workload, to_torch
from numr_jax._timing import median_seconds

_ROUNDS = 5  # libraries take turns, so that a drift in the machine's speed falls on all alike
_PAUSE_SECONDS = 0.03  # a library's idle threads spin for a while after its last call


@dataclass(frozen=True)
class Measurement:
    workload: Workload
    ours: float
    peers: dict[str, float]

    @property
    def best_peer(self) -> str:
        return min(self.peers, key=self.peers.__getitem__)

    @property
    def ratio(self) -> float:
        return self.peers[self.best_peer] / self.ours

    @property
    def ratio_to_stock(self) -> float:
        return self.peers["JAX"] / self.ours


def measure(workload: Workload, budget: float) -> Measurement:
    inputs = workload.inputs()
    with jax.enable_x64(any(array.dtype.itemsize == 8 for array in inputs)):
        arrays = [jnp.array(array) for array in inputs]
        calls = {
            "ours": partial(jax.jit(workload.ours), *arrays),
            "JAX": partial(jax.jit(workload.stock), *arrays),
        }
        jax.tree.map(partial(_check, workload), calls["ours"](), calls["JAX"]())
        if workload.numpy and all(array.dtype.kind in "biuf" for array in inputs):
            calls["NumPy"] = partial(workload.numpy, *inputs)
        if workload.torch and find_spec("torch"):
            calls["PyTorch"] = partial(workload.torch, *map(to_torch, inputs))
        calls |= {library: prepare() for library, prepare in workload.prepared.items()}
        rounds: dict[str, list[float]] = {library: [] for library in calls}
        for _ in range(_ROUNDS):
            for library, call in calls.items():
                if not rounds[library] or rounds[library][0] < budget:  # one round of a slow call
                    time.sleep(_PAUSE_SECONDS)
                    rounds[library].append(median_seconds(call, budget / _ROUNDS))
    seconds = {library: statistics.median(times) for library, times in rounds.items()}
    return Measurement(workload, seconds.pop("ours"), seconds)


def _check(workload: Workload, ours: jax.Array, stock: jax.Array) -> None:
    if not workload.tolerance:
        return np.testing.assert_array_equal(ours, stock, err_msg=workload.name, strict=True)
    ours, stock = (np.asarray(array, np.float64) for array in (ours, stock))
    distance = np.linalg.norm(ours - stock) / np.linalg.norm(stock)
    np.testing.assert_array_less(distance, workload.tolerance, err_msg=workload.name)
