"""For tests that need a process of their own."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="uses /proc and Linux's limits")


def run_python(*arguments, cwd=Path(__file__).parent.parent, **environment):
    return subprocess.run(
        [sys.executable, *arguments],
        cwd=cwd,
        env={**os.environ, "JAX_PLATFORMS": "cpu", **environment},
        capture_output=True,
        text=True,
        timeout=300,
    )


def run_script(script, before="", **environment):
    prelude = "import jax, jax.numpy as jnp, numpy as np, numr_jax as nx\n"
    process = run_python("-c", before + prelude + textwrap.dedent(script), **environment)
    assert process.returncode == 0, process.stderr
    return process.stdout
