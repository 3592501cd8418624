"""Workloads of the sort and top-k families."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import numr_jax as nx
from benchmarks.workload import DISTRIBUTIONS, Workload, describe, draw, random_rows

_DTYPES = (
    *("float32",) * 4,
    *("float64", "bfloat16", "float16", "int64", "int32", "int16", "uint8"),
)


def _stable_if_faster(dtype: str) -> dict[str, str]:
    """NumPy's stable sort is a radix sort on bytes."""
    return {"kind": "stable"} if dtype == "uint8" else {}


def sort(shape: tuple[int, ...], dtype: str, data: str = "normal", axis: int = -1) -> Workload:
    return Workload(
        "sort",
        describe("sort", shape, dtype, data, f"axis={axis}"),
        lambda: (draw(shape, dtype, data, axis),),
        ours=partial(nx.sort, axis=axis),
        stock=partial(jnp.sort, axis=axis),
        numpy=partial(np.sort, axis=axis, **_stable_if_faster(dtype)),
        torch=lambda x: x.sort(axis),
    )


def argsort(shape: tuple[int, ...], dtype: str, data: str = "normal", axis: int = -1) -> Workload:
    return Workload(
        "sort",
        describe("argsort", shape, dtype, data, f"axis={axis}"),
        lambda: (draw(shape, dtype, data, axis),),
        ours=partial(nx.argsort, axis=axis),
        stock=partial(jnp.argsort, axis=axis),
        numpy=partial(np.argsort, axis=axis, **_stable_if_faster(dtype)),
        torch=lambda x: x.argsort(axis),
    )


def top_k(
    shape: tuple[int, ...], dtype: str, k: int, data: str = "normal", axis: int = -1
) -> Workload:
    def numpy(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        indices = np.split(np.argpartition(x, -k, axis), [shape[axis] - k], axis)[1]
        values = np.take_along_axis(x, indices, axis)
        order = np.flip(np.argsort(values, axis), axis)
        return np.take_along_axis(values, order, axis), np.take_along_axis(indices, order, axis)

    return Workload(
        "top-k",
        describe("top_k", shape, dtype, f"k={k}", data, f"axis={axis}"),
        lambda: (draw(shape, dtype, data, axis),),
        ours=partial(nx.top_k, k=k, axis=axis),
        stock=lambda x: tuple(jax.lax.top_k(x, k, axis=axis)),
        numpy=numpy,
        torch=lambda x: x.topk(k, axis),
    )


WORKLOADS = [
    sort((1_000_000,), "float32"),
    sort((10_000_000,), "float32"),
    sort((1_000_000,), "float64"),
    sort((1_000_000,), "int32", "17 distinct values"),
    sort((65536, 16), "float32"),
    sort((1024, 1024), "float32"),
    sort((32, 65536), "float32", axis=0),
    sort((32, 50257), "bfloat16"),
    argsort((1_000_000,), "float32"),
    argsort((1_000_000,), "float64"),
    argsort((16384, 64), "float32"),
    argsort((1_000_000,), "int32", "17 distinct values"),
    top_k((32, 128256), "float32", 50),
    top_k((16384, 64), "float32", 8),
    top_k((1_000_000,), "float32", 1000),
    top_k((256, 10000), "float64", 100),
    top_k((32, 128256), "bfloat16", 50),
]


GPU_WORKLOADS = [
    sort((1 << 26,), "float32"),
    sort((1 << 20, 32), "float32"),
    sort((32768, 1024), "float32"),
    sort((256, 128256), "float32"),
    sort((64, 524288), "float32", axis=0),
    argsort((1 << 25,), "float32"),
    argsort((262144, 128), "float32"),
    argsort((8192, 4096), "float32"),
    argsort((256, 128256), "bfloat16"),
    top_k((256, 128256), "float32", 50),
    top_k((8, 128256), "float32", 50),
    top_k((262144, 256), "float32", 8),
    top_k((1 << 26,), "float32", 1000),
    top_k((1024, 65536), "bfloat16", 2048),
]


def random_sort(rng: np.random.Generator) -> Workload:
    shape, axis = random_rows(rng)
    operation = sort if rng.random() < 0.6 else argsort
    return operation(shape, str(rng.choice(_DTYPES)), _random_data(rng), axis)


def random_top_k(rng: np.random.Generator) -> Workload:
    shape, axis = random_rows(rng)
    k = int(shape[axis] ** (rng.random() ** 1.5))
    return top_k(shape, str(rng.choice(_DTYPES)), k, _random_data(rng), axis)


def _random_data(rng: np.random.Generator) -> str:
    return "normal" if rng.random() < 0.4 else str(rng.choice(DISTRIBUTIONS))


RANDOM = [random_sort, random_top_k]
