"""Workloads of the search and where families."""

import math
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import numr_jax as nx
from benchmarks.workload import SCALE_BITS, Workload, describe, draw, random_rows


def _torch(name: str, *arguments: Any, **options: Any) -> Any:
    import torch

    return getattr(torch, name)(*arguments, **options)


def _ids(count: int, bins: int, skewed: bool) -> np.ndarray:
    rng = np.random.default_rng(0)
    return ((rng.zipf(2.0, count) - 1) % bins if skewed else rng.integers(bins, size=count)).astype(
        np.int32
    )


def searchsorted(
    length: int, queries: int, dtype: str = "float32", data: str = "normal", rows: int | None = None
) -> Workload:
    """With `rows`, each has its own table. Ordered distributions apply to the queries."""
    batch = () if rows is None else (rows,)

    def inputs() -> tuple[np.ndarray, np.ndarray]:
        table = draw((*batch, length), dtype, "normal" if data == "sorted" else data)
        return np.sort(table), draw((*batch, queries), dtype, data, seed=1)

    return Workload(
        "search",
        describe("searchsorted", (*batch, length), dtype, f"{queries} queries", data),
        inputs,
        ours=jax.vmap(nx.searchsorted) if batch else nx.searchsorted,
        stock=jax.vmap(jnp.searchsorted) if batch else jnp.searchsorted,
        numpy=None if batch else np.searchsorted,
        torch=partial(_torch, "searchsorted", out_int32=True),
    )


def unique(
    count: int, keys: int, dtype: str = "int32", spread: str = "", inverse: bool = False
) -> Workload:
    """`spread` is "" for consecutive keys, "wide" for scattered ones, or "skewed"."""

    def inputs() -> tuple[np.ndarray]:
        ids = _ids(count, keys, spread == "skewed")
        return (draw((keys,), dtype)[ids] if spread or "float" in dtype else ids.astype(dtype),)

    options = {"return_counts": True, "return_inverse": inverse}
    return Workload(
        "search",
        describe("unique+counts" + "+inverse" * inverse, (count,), dtype, f"{keys} keys", spread),
        inputs,
        ours=partial(nx.unique, size=min(keys, count), **options),
        stock=partial(jnp.unique, size=min(keys, count), **options),
        numpy=partial(np.unique, **options),
        torch=partial(_torch, "unique", **options),
    )


def _sparse(shape: tuple[int, ...], dtype: str, density: float) -> np.ndarray:
    return (np.random.default_rng(0).random(shape) < density).astype(dtype)


def nonzero(shape: tuple[int, ...], density: float, dtype: str = "bool") -> Workload:
    @cache
    def size() -> int:
        return int(np.count_nonzero(_sparse(shape, dtype, density)))

    return Workload(
        "search",
        describe("nonzero", shape, dtype, f"density {density:.2g}"),
        lambda: (_sparse(shape, dtype, density),),
        ours=lambda x: nx.nonzero(x, size=size()),
        stock=lambda x: jnp.nonzero(x, size=size()),
        numpy=np.nonzero,
        torch=partial(_torch, "nonzero"),
    )


def count_nonzero(shape: tuple[int, ...], dtype: str, axis: int | None) -> Workload:
    return Workload(
        "search",
        describe("count_nonzero", shape, dtype, f"axis={axis}"),
        lambda: (_sparse(shape, dtype, 0.5),),
        ours=partial(nx.count_nonzero, axis=axis),
        stock=partial(jnp.count_nonzero, axis=axis),
        numpy=partial(np.count_nonzero, axis=axis),
        torch=partial(_torch, "count_nonzero", dim=axis),
    )


def unravel_index(count: int, shape: tuple[int, ...]) -> Workload:
    return Workload(
        "search",
        describe("unravel_index", (count,), "int32", f"into {'x'.join(map(str, shape))}"),
        lambda: (_ids(count, math.prod(shape), False),),
        ours=partial(nx.unravel_index, shape=shape),
        stock=partial(jnp.unravel_index, shape=shape),
        numpy=partial(np.unravel_index, shape=shape),
    )


def bincount(count: int, bins: int, weights: str = "", skewed: bool = False) -> Workload:
    return Workload(
        "search",
        describe(
            "bincount",
            (count,),
            "int32",
            f"{bins} bins",
            weights and f"{weights} weights",
            "skewed" * skewed,
        ),
        # Small whole weights make every order of summation give the same result.
        lambda: (
            _ids(count, bins, skewed),
            *([_ids(count, 3, False).astype(weights)] if weights else []),
        ),
        ours=partial(nx.bincount, length=bins),
        stock=partial(jnp.bincount, length=bins),
        numpy=partial(np.bincount, minlength=bins),
        torch=partial(_torch, "bincount", minlength=bins),
    )


def where(*shapes: tuple[int, ...], dtype: str = "float32") -> Workload:
    return Workload(
        "where",
        f"where {' '.join('x'.join(map(str, shape)) or 'scalar' for shape in shapes)} {dtype}",
        lambda: (
            _sparse(shapes[0], "bool", 0.5),
            draw(shapes[1], dtype),
            draw(shapes[2], dtype, seed=1),
        ),
        ours=nx.where,
        stock=jnp.where,
        numpy=np.where,
        torch=partial(_torch, "where"),
    )


WORKLOADS = [
    searchsorted(1_000_000, 1_000_000),
    searchsorted(1_000_000, 1_000_000, data="sorted"),
    searchsorted(256, 1_000_000),
    searchsorted(64, 128, rows=8192),
    unique(1_000_000, 1000),
    unique(1_000_000, 1_000_000),
    unique(1_000_000, 1_000_000, "float32"),
    unique(1_000_000, 1000, "int64", "wide"),
    unique(1_000_000, 100_000, "int32", "skewed", inverse=True),
    nonzero((2000, 2000), 0.1),
    nonzero((4_000_000,), 0.5),
    bincount(4_000_000, 256),
    bincount(4_000_000, 100_000),
    bincount(4_000_000, 1000, "float32", skewed=True),
    where((4_000_000,), (4_000_000,), (4_000_000,)),
    where((1, 512, 512), (16, 512, 512), ()),
    where((16_000_000,), (16_000_000,), ()),
]


GPU_WORKLOADS = [
    searchsorted(1 << 24, 1 << 24),
    searchsorted(256, 1 << 26),
    searchsorted(64, 128, rows=262144),
    unique(1 << 25, 1000),
    unique(1 << 25, 1 << 25),
    nonzero((8192, 8192), 0.1),
    bincount(1 << 26, 256),
    bincount(1 << 26, 100_000),
    where((1 << 26,), (1 << 26,), (1 << 26,)),
]


def _size(
    rng: np.random.Generator, least: float = 15 + SCALE_BITS, most: float = 22 + SCALE_BITS
) -> int:
    return int(2 ** rng.uniform(least, most))


def random_search(rng: np.random.Generator) -> Workload:
    dtype = str(rng.choice(["float32", "float32", "float64", "int32", "int64"]))
    count, small = _size(rng), _size(rng, 2, 21)
    shape, axis = random_rows(rng)
    match rng.integers(10):
        case 0 | 1:
            data = str(rng.choice(["normal", "uniform", "heavy tail", "sorted", "half zeros"]))
            return searchsorted(small, count, dtype, data)
        case 2:
            length, queries = _size(rng, 2, 12), _size(rng, 0, 12)
            return searchsorted(length, queries, dtype, rows=count // max(length, queries))
        case 3 | 4:
            spread = str(rng.choice(["", "wide", "skewed"]))
            return unique(count, small, dtype, spread, inverse=rng.random() < 0.3)
        case 5 | 6:
            flat = rng.random() < 0.5
            dtype = dtype if rng.random() < 0.3 else "bool"
            return nonzero((count,) if flat else shape, 10 ** rng.uniform(-3, 0), dtype)
        case 7 | 8:
            weights = str(rng.choice(["", "", "float32", "float64"]))
            return bincount(count, small, weights, skewed=rng.random() < 0.3)
    if rng.random() < 0.5:
        return unravel_index(count, tuple(_size(rng, 1, 7) for _ in range(rng.integers(2, 5))))
    return count_nonzero(
        shape, str(rng.choice([dtype, "bool"])), axis if rng.random() < 0.7 else None
    )


def random_where(rng: np.random.Generator) -> Workload:
    shares = rng.dirichlet(np.ones(rng.integers(1, 4)))
    full = np.exp2(shares * (rng.uniform(15, 23) + SCALE_BITS)).astype(int)
    shapes = [np.where(rng.random(len(full)) < 0.6, full, 1) for _ in range(3)]
    shapes[rng.integers(2)] = full
    dtype = str(rng.choice(["float32", "float32", "float64", "bfloat16", "int32"]))
    return where(*(tuple(shape.tolist()) for shape in shapes), dtype=dtype)


RANDOM = [random_search, random_search, random_where]
