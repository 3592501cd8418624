"""Lets a kernel sum over axes that are sharded, with each device's slice as an item of a batch."""

import math
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.export import is_symbolic_dim


def sum_slices(
    call: Callable[..., Sequence[jax.Array]],
    operands: Sequence[jax.Array],
    results: Sequence[ShapedArray],
    batch_rank: int,
    partitions: int,
    contracted: int,
) -> list[jax.Array]:
    """Cuts each contracted axis into a slice per device, and adds the slices' results."""
    axes = range(batch_rank, batch_rank + contracted)
    sharding = max((jax.typeof(x).sharding for x in operands), key=lambda s: sum(map(bool, s.spec)))
    names = [sharding.spec[axis] for axis in axes]
    sizes = [operands[0].shape[axis] for axis in axes]

    def count_slices(size: int, name: Any) -> int:
        if is_uncut(size, name, sharding.mesh):
            return 1
        return math.gcd(size, partitions) if name else min(size, partitions)

    counts = list(map(count_slices, sizes, names))
    extras = [-size % count for size, count in zip(sizes, counts, strict=True)]

    def cut(x: jax.Array) -> jax.Array:
        if any(extra != 0 for extra in extras):  # zeros add nothing to the sums
            x = jnp.pad(
                x,
                [(0, 0)] * batch_rank + [(0, n) for n in extras] + [(0, 0)] * (x.ndim - axes.stop),
            )
        pairs = chain(
            *((count, x.shape[axis] // count) for count, axis in zip(counts, axes, strict=True))
        )
        spec = jax.P(
            *jax.typeof(x).sharding.spec[:batch_rank], *chain(*((name, None) for name in names))
        )
        x = x.reshape(
            *x.shape[:batch_rank],
            *pairs,
            *x.shape[axes.stop :],
            out_sharding=sharding.update(spec=spec) if any(spec) else None,
        )
        return jnp.moveaxis(x, [2 * axis - batch_rank for axis in axes], axes)

    def sliced(aval: ShapedArray) -> ShapedArray:
        spec = jax.P(*aval.sharding.spec[:batch_rank], *names, *aval.sharding.spec[batch_rank:])
        shape = (*aval.shape[:batch_rank], *counts, *aval.shape[batch_rank:])
        dtype = aval.dtype if aval.dtype.itemsize >= 4 else np.dtype(np.float32)  # to round once
        return aval.update(shape=shape, dtype=dtype, sharding=aval.sharding.update(spec=spec))

    parts = call(*map(cut, operands), results=list(map(sliced, results)), batch_rank=axes.stop)
    return [
        part.sum(tuple(axes)).astype(aval.dtype) for part, aval in zip(parts, results, strict=True)
    ]


def is_uncut(size: int, mesh_axes: Any, mesh: Any) -> bool:
    """Whether an axis is known to lie whole on every device."""
    return is_symbolic_dim(size) or size == 0 or (mesh.are_all_axes_explicit and not mesh_axes)
