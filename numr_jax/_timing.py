"""The one way that the project times a call."""

import statistics
import time
from collections.abc import Callable

import jax


def median_seconds(call: Callable[[], object], budget: float = 0.3) -> float:
    """Times `call` until its results are ready: after a warm-up, for about `budget` seconds."""

    def once() -> float:
        start = time.perf_counter()
        jax.block_until_ready(call())
        return time.perf_counter() - start

    once()
    deadline = time.perf_counter() + budget
    times = [once() for _ in range(3)]
    while time.perf_counter() < deadline:
        times.append(once())
    return statistics.median(times)
