"""What a workload is, and the data that workloads run on."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

ON_GPU = jax.default_backend() == "gpu"
SCALE_BITS = 4 if ON_GPU else 0  # random workloads are this many doublings larger


@dataclass(frozen=True)
class Workload:
    """One computation, spelled for each library. Each function takes that library's arrays."""

    family: str
    name: str
    inputs: Callable[[], tuple[np.ndarray, ...]]
    ours: Callable[..., Any]
    stock: Callable[..., Any]
    numpy: Callable[..., Any] | None = None
    torch: Callable[..., Any] | None = None
    # Peers that need setting up: each function returns the call to time.
    prepared: Mapping[str, Callable[[], Callable[[], Any]]] = field(default_factory=dict)
    tolerance: float = 0  # on the relative L2 distance from stock JAX's result


def to_torch(array: np.ndarray) -> Any:
    import torch

    device = "cuda" if ON_GPU else "cpu"
    if array.dtype == jnp.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).to(device)
    return torch.from_numpy(array).to(device)


DISTRIBUTIONS = (
    *("normal", "uniform", "heavy tail", "17 distinct values", "half zeros", "masked"),
    *("sorted", "reversed", "all equal", "organ pipe"),
)


def draw(
    shape: tuple[int, ...], dtype: str, distribution: str = "normal", axis: int = -1, seed: int = 0
) -> np.ndarray:
    """Seeded data. Ordered distributions are ordered along `axis`."""
    rng = np.random.default_rng(seed)
    values = rng.standard_normal(shape)
    match distribution:
        case "uniform":
            values = rng.random(shape)
        case "heavy tail":
            values = rng.standard_cauchy(shape)
        case "17 distinct values":
            return rng.integers(17, size=shape).astype(jnp.dtype(dtype))
        case "half zeros":  # as after a ReLU
            values = np.maximum(values, 0)
        case "masked":  # as attention logits are
            values[rng.random(shape) < 0.1] = -1e4
        case "sorted":
            values = np.sort(values, axis)
        case "reversed":
            values = -np.sort(values, axis)
        case "all equal":
            values = np.ones(shape)
        case "organ pipe":
            rising, falling = np.array_split(values, 2, axis)
            values = np.concatenate([np.sort(rising, axis), -np.sort(falling, axis)], axis)
    if jnp.issubdtype(dtype, jnp.integer):
        limits = np.iinfo(dtype)
        values = np.clip(values / 8, -0.49, 0.49) * (limits.max - limits.min)
        values += (limits.max + limits.min) // 2
    return np.array(values, jnp.dtype(dtype), order="C")


def describe(operation: str, shape: tuple[int, ...], dtype: str, *details: str) -> str:
    shown = [detail for detail in details if detail not in ("", "normal", "axis=-1")]
    return ", ".join([f"{operation} {'x'.join(map(str, shape))} {dtype}", *shown])


def random_rows(rng: np.random.Generator) -> tuple[tuple[int, ...], int]:
    """A shape of 30 thousand to 4 million elements, before scaling, and an axis of it."""
    size = 2 ** (rng.uniform(15, 22) + SCALE_BITS)

    length = int(2 ** rng.uniform(1.5, np.log2(size)))
    rows = int(size / length)
    return ((length, rows), 0) if rng.random() < 0.25 else ((rows, length), -1)
