"""The one way that the project times a call."""

import statistics
import time
from collections.abc import Callable

import jax


def median_seconds(
    call: Callable[[], object],
    budget: float = 0.3,
    queued: int = 1,
    wait: Callable[[object], object] = jax.block_until_ready,
) -> float:
    """Times `call` until its results are ready: after a warm-up, for about `budget` seconds.

    Each timing is of `queued` calls, of which only the last is waited for.
    """

    def once() -> float:
        start = time.perf_counter()
        for _ in range(queued - 1):
            call()
        wait(call())
        return (time.perf_counter() - start) / queued

    once()
    deadline = time.perf_counter() + budget
    times = [once() for _ in range(3)]
    while time.perf_counter() < deadline:
        times.append(once())
    return statistics.median(times)
