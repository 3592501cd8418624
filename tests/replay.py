"""Lets compute-sanitizer check the CUDA calls of some tests, which it would slow down too much.

As a pytest plugin, this records the types and attributes of each call. As a program, it makes them
again, smallest first, on crowded and on scattered values. docs/cuda.md has the commands.
"""

import math
import os
import pickle
import shutil
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from numr_jax import _cuda, _ffi_call

RECORDS = Path("build/cuda_calls")
recorded = set()


def pytest_sessionstart(session):
    if not hasattr(session.config, "workerinput"):
        shutil.rmtree(RECORDS, ignore_errors=True)

    def record(target, operands, results, attributes, batch_rank, partitions):
        size = _cuda.workspace_per_item(
            target, operands, results, attributes, batch_rank, partitions
        )
        inputs, outputs = (tuple((x.shape, x.dtype) for x in xs) for xs in (operands, results))
        outputs += (((size,), np.dtype("uint8")),) * (size > 0)
        if partitions == 1:
            recorded.add((target, inputs, outputs, (*attributes.items(), ("workspace", size > 0))))
        return size

    _ffi_call.workspace_per_item = record


def pytest_sessionfinish():
    RECORDS.mkdir(parents=True, exist_ok=True)
    (RECORDS / str(os.getpid())).write_bytes(pickle.dumps(recorded))


def replay(target, inputs, outputs, attributes):
    rng = np.random.default_rng(0)
    call = jax.ffi.ffi_call(target, [jax.ShapeDtypeStruct(*type_) for type_ in outputs])
    compiled = jax.jit(lambda *xs: call(*xs, **{name: np.int64(v) for name, v in attributes}))

    def crowded(shape, dtype):
        return rng.integers(-1, 4, shape)

    def scattered(shape, dtype):
        is_float = jnp.issubdtype(dtype, jnp.floating)
        return rng.standard_normal(shape) if is_float else np.int64(2 ** rng.uniform(0, 17, shape))

    for draw in (crowded, scattered):
        jax.block_until_ready(compiled(*(np.asarray(draw(*x)).astype(x[1]) for x in inputs)))


def main(share=0, shares=1):
    calls = set().union(*(pickle.loads(path.read_bytes()) for path in RECORDS.glob("*")))
    if not calls:
        sys.exit("no calls are recorded: run pytest -p tests.replay on a GPU first")
    ordered = sorted(calls, key=lambda c: (sum(math.prod(shape) for shape, _ in c[1]), repr(c)))
    with jax.enable_x64():
        for call in ordered[share::shares]:
            replay(*call)
    print(f"made {len(ordered[share::shares])} of {len(calls)} calls")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
