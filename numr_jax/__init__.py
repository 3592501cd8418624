"""Fast native kernels for JAX, with JAX's own signatures and results."""

import importlib
from types import ModuleType

from numr_jax._accelerate import accelerate, explain
from numr_jax._bincount import bincount
from numr_jax._conv import conv1d, conv2d, depthwise_conv2d
from numr_jax._conv_general import conv_general_dilated
from numr_jax._count_nonzero import count_nonzero
from numr_jax._nonzero import argwhere, flatnonzero, nonzero
from numr_jax._searchsorted import searchsorted
from numr_jax._solvers import (
    apply_lu_permutation,
    backward_sub,
    cholesky,
    det,
    det_from_lu,
    forward_sub,
    inv,
    lu_factor,
    lu_solve,
    slogdet,
    solve,
    solve_triangular,
)
from numr_jax._sorting import argsort, sort, sort_with_indices, top_k
from numr_jax._unique import count_unique, unique
from numr_jax._unravel_index import unravel_index
from numr_jax._where import where

__all__ = [
    "accelerate",
    "apply_lu_permutation",
    "argsort",
    "argwhere",
    "backward_sub",
    "bincount",
    "cholesky",
    "conv1d",
    "conv2d",
    "conv_general_dilated",
    "count_nonzero",
    "count_unique",
    "depthwise_conv2d",
    "det",
    "det_from_lu",
    "explain",
    "flatnonzero",
    "forward_sub",
    "inv",
    "lu_factor",
    "lu_solve",
    "nonzero",
    "searchsorted",
    "slogdet",
    "solve",
    "solve_triangular",
    "sort",
    "sort_with_indices",
    "top_k",
    "unique",
    "unravel_index",
    "where",
]


def __getattr__(name: str) -> ModuleType:
    """`numr_jax.webgpu` is imported when it is first used."""
    if name != "webgpu":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")
