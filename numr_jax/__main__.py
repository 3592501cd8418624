"""`python -m numr_jax`: says what is in use, and races it against stock JAX."""

from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import numr_jax as nx
from numr_jax._cuda import obstacle
from numr_jax._library import INSTRUCTION_SET, SUPPORTED_INSTRUCTION_SETS
from numr_jax._timing import median_seconds
from numr_jax.webgpu._adapter import describe_adapter

_SECONDS_PER_TIMING = 0.1


def _race(name: str, ours: Callable[..., Any], stock: Callable[..., Any], *inputs: Any) -> None:
    arrays = jax.device_put(inputs)
    calls = [partial(jax.jit(function), *arrays) for function in (ours, stock)]
    jax.tree.map(
        partial(np.testing.assert_allclose, atol=1e-2), *(jax.tree.leaves(call()) for call in calls)
    )
    fast, slow = (1e3 * median_seconds(call, _SECONDS_PER_TIMING) for call in calls)
    print(f"{name:<34}{fast:9.2f} ms{slow:9.2f} ms{slow / fast:8.1f}x", flush=True)


def main() -> None:
    print(", ".join(f"{name} {version(name)}" for name in ("numr_jax", "jax", "jaxlib", "numpy")))
    supported = ", ".join(SUPPORTED_INSTRUCTION_SETS)
    print(f"cpu: native kernels for {INSTRUCTION_SET} (this processor runs {supported})")
    reason = obstacle()
    print(f"gpu: {f'stock JAX would run there, as {reason}' if reason else 'native CUDA kernels'}")
    print(f"webgpu: {describe_adapter()}")

    place = f"on the {jax.default_backend().upper()}"
    print(f"\n{place:<34}{'numr_jax':>12}{'stock JAX':>12}{'ratio':>9}")
    normal = partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
    _race("sort 500000", nx.sort, jnp.sort, normal(500_000))
    _race("sort 16384x32", nx.sort, jnp.sort, normal((16384, 32)))
    _race("argsort 500000", nx.argsort, jnp.argsort, normal(500_000))
    logits = normal((32, 128_000))
    _race("top_k 32x128000, k=50", partial(nx.top_k, k=50), partial(jax.lax.top_k, k=50), logits)
    table, queries = np.sort(normal(500_000)), normal(500_000)
    _race("searchsorted 500000 in 500000", nx.searchsorted, jnp.searchsorted, table, queries)
    ids = np.rint(100 * queries).astype(np.int32)
    _race("unique 500000", partial(nx.unique, size=1000), partial(jnp.unique, size=1000), ids)
    layer = {"window_strides": (1, 1), "padding": "SAME", "feature_group_count": 96}
    convs = (partial(module.conv_general_dilated, **layer) for module in (nx, jax.lax))
    _race(
        "depthwise conv 4x96x56x56, 3x3",
        next(convs),
        next(convs),
        normal((4, 96, 56, 56)),
        normal((96, 1, 3, 3)),
    )
    matrices = normal((20_000, 8, 8)) + 9 * np.eye(8, dtype=np.float32)
    _race("solve 20000x8x8", nx.solve, jnp.linalg.solve, matrices, normal((20_000, 8, 1)))


if __name__ == "__main__":
    main()
