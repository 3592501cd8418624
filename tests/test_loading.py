"""Importing the package, and choosing its kernels."""

import jax
import pytest

from numr_jax._library import SUPPORTED_INSTRUCTION_SETS
from tests.processes import run_python, run_script


@pytest.mark.parametrize("cap", ["baseline", "avx2", "avx512"])
def test_the_instruction_set_can_be_capped(cap):
    script = "import sys; print(*(m for m in sys.modules if m.startswith('_numr_jax.cpu_')))"
    expected = cap if cap in SUPPORTED_INSTRUCTION_SETS else SUPPORTED_INSTRUCTION_SETS[-1]
    loaded = set(run_script(script, NUMR_JAX_ISA=cap).split())
    assert loaded == {"_numr_jax.cpu_features", f"_numr_jax.cpu_{expected}"}


def test_an_unknown_instruction_set_is_refused():
    process = run_python("-c", "import numr_jax", NUMR_JAX_ISA="sse9")
    assert "NUMR_JAX_ISA must be one of baseline, avx2, avx512; got 'sse9'" in process.stderr


def test_the_self_check_runs_from_anywhere(tmp_path):
    process = run_python("-m", "numr_jax", cwd=tmp_path)
    assert process.returncode == 0, process.stderr
    assert f"jax {jax.__version__}" in process.stdout
    assert "\nwebgpu: " in process.stdout
    assert "top_k" in process.stdout


def test_slow_imports_wait_until_they_are_needed():
    script = "import sys; print(*{m.split('.')[0] for m in sys.modules})"
    assert not {"scipy", "wgpu", "flax"} & set(run_script(script).split())
