"""Whether a call can run on the CUDA kernels, and the workspace that it needs there."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.core import ShapedArray
from jax.export import is_symbolic_dim

from numr_jax._library import CUDA_MODULE


class Declined(Exception):
    """The call is left to stock JAX, for the reason given."""


@functools.cache
def obstacle() -> str | None:
    """Why the CUDA kernels cannot run in this process, or None if they can."""
    if not CUDA_MODULE:
        return "this build has no CUDA kernels (reinstall with NUMR_JAX_CUDA=ON)"
    try:
        devices = jax.local_devices(backend="cuda")
    except RuntimeError:
        return "JAX sees no NVIDIA GPU"
    for device in devices:
        if error := CUDA_MODULE.probe(device.local_hardware_id):
            return f"this build's kernels cannot run on the {device.device_kind} ({error})"
    return None


def workspace_per_item(
    target: str,
    operands: Sequence[ShapedArray],
    results: Sequence[ShapedArray],
    attributes: Mapping[str, Any],
    batch_rank: int,
    partitions: int,
) -> int:
    """The bytes for each item of the batch that suffice, however XLA cuts the batch axes.

    The handler itself works that out, from the shapes alone. Raises `Declined`.
    """
    if reason := obstacle():
        raise Declined(reason)
    if any(is_symbolic_dim(size) for aval in (*operands, *results) for size in aval.shape):
        raise Declined("its workspace cannot be planned for a symbolic shape")
    lists = {name: np.ravel(value).tolist() for name, value in attributes.items()}

    def plan(cuts: tuple[int, ...]) -> int:
        def shard(aval: ShapedArray) -> tuple[str, list[int]]:
            batch = [-(-size // cut) for size, cut in zip(aval.shape, cuts, strict=False)]
            return aval.dtype.name, [*batch, *aval.shape[batch_rank:]]

        outputs = list(map(shard, results))
        outcome = CUDA_MODULE.plan(target, list(map(shard, operands)), outputs, lists)
        if isinstance(outcome, str):
            raise Declined(outcome)
        return -(-outcome // max(math.prod(outputs[0][1][:batch_rank]), 1))

    return max(map(plan, _cuts(batch_rank, partitions)))


def _cuts(rank: int, partitions: int) -> Iterator[tuple[int, ...]]:
    """Each way to spread that many axes over the devices, or over some of them."""
    if rank == 0:
        yield ()
        return
    for cut in (n for n in range(1, partitions + 1) if partitions % n == 0):
        yield from ((cut, *rest) for rest in _cuts(rank - 1, partitions // cut))
