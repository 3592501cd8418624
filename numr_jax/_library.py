"""Loads the compiled kernels for this processor and registers them with XLA."""

import importlib
import os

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

for _name, _handler in (
    importlib.import_module(f"_numr_jax.cpu_{INSTRUCTION_SET}").targets().items()
):
    jax.ffi.register_ffi_target(_name, _handler, platform="cpu")
    jax.ffi.register_ffi_target_as_batch_partitionable(_name)
