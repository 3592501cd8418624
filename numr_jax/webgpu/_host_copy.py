"""Copies between JAX's arrays and mapped buffers, on several threads: one cannot fill the bus."""

import ctypes
import mmap
import os
from concurrent.futures import Future, ThreadPoolExecutor, wait

import numpy as np

_THREADS = min(8, os.cpu_count() or 1)
_LEAST_PART = 1 << 18  # elements; copying fewer is quicker than waking a thread
_HUGE_PAGE = 2 << 20  # bytes

_POOL = ThreadPoolExecutor(_THREADS, "numr_jax.webgpu")


def copy(target: np.ndarray, source: np.ndarray) -> None:
    """Copies a vector, in `target`'s dtype. No thread outlasts this, even on an error."""
    size = len(source)
    step = max(-(-size // (_THREADS * _LEAST_PART)), 1) * _LEAST_PART

    def copy_from(start: int) -> None:
        with np.errstate(all="ignore"):  # rounding to a narrow float may overflow
            np.copyto(target[start : start + step], source[start : start + step], "unsafe")

    started: list[Future[None]] = []
    try:
        for start in range(step, size, step):
            try:
                started.append(_POOL.submit(copy_from, start))
            except RuntimeError:  # the pool closes at exit, before JAX has finished its calls
                _POOL.shutdown()  # if it only failed to start a thread, the part is still queued
                copy_from(start)
        copy_from(0)
    finally:
        wait(started)
    for future in started:
        future.result()


def prefer_huge_pages(array: np.ndarray) -> None:
    """XLA's large results are fresh memory, whose page faults would take longer than the copy."""
    start = -(-array.ctypes.data // _HUGE_PAGE) * _HUGE_PAGE
    length = (array.ctypes.data + array.nbytes - start) // _HUGE_PAGE * _HUGE_PAGE
    if length > 0 and hasattr(mmap, "MADV_HUGEPAGE"):
        madvise = ctypes.CDLL(None).madvise
        madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)
