"""Loads the compiled kernels for this processor, and for GPUs, and registers them with XLA."""

import functools
import importlib
import os
from importlib.util import find_spec
from typing import Any

import jax

_INSTRUCTION_SETS = ("baseline", "avx2", "avx512")  # narrowest first

# The compiled modules are installed beside this package, so they are found from a checkout too.
SUPPORTED_INSTRUCTION_SETS: list[str] = importlib.import_module(
    "_numr_jax.cpu_features"
).instruction_sets()


def _choose_instruction_set() -> str:
    cap = os.environ.get("NUMR_JAX_ISA") or _INSTRUCTION_SETS[-1]
    if cap not in _INSTRUCTION_SETS:
        raise ValueError(f"NUMR_JAX_ISA must be one of {', '.join(_INSTRUCTION_SETS)}; got {cap!r}")
    return SUPPORTED_INSTRUCTION_SETS[: _INSTRUCTION_SETS.index(cap) + 1][-1]


INSTRUCTION_SET = _choose_instruction_set()

_MODULE = importlib.import_module(f"_numr_jax.cpu_{INSTRUCTION_SET}")

CUDA_MODULE: Any = find_spec("_numr_jax.cuda") and importlib.import_module("_numr_jax.cuda")

for _name, _handler in _MODULE.targets().items():
    jax.ffi.register_ffi_target(_name, _handler, platform="cpu")
    jax.ffi.register_ffi_target_as_batch_partitionable(_name)
for _name, _handler in CUDA_MODULE.targets().items() if CUDA_MODULE else ():
    jax.ffi.register_ffi_target(_name, _handler, platform="CUDA")


@functools.cache
def load_lapack() -> None:
    """Hands SciPy's routines to the kernels. Importing it is slow, so that waits until needed."""
    for module, routines in (("cython_lapack", ("getrf", "potrf")), ("cython_blas", ("trsm",))):
        capsules = importlib.import_module(f"scipy.linalg.{module}").__pyx_capi__
        for name in (prefix + routine for routine in routines for prefix in "sd"):
            _MODULE.install_lapack(name, capsules[name])
