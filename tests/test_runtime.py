"""What all kernels stand on: loading, threads, errors and memory."""

import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

import numr_jax as nx
from numr_jax._library import SUPPORTED_INSTRUCTION_SETS
from tests.data import draw

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="uses /proc and Linux's limits")


def run_python(*arguments, cwd=None, **environment):
    return subprocess.run(
        [sys.executable, *arguments],
        cwd=cwd,
        env={**os.environ, "JAX_PLATFORMS": "cpu", **environment},
        capture_output=True,
        text=True,
        timeout=300,
    )


def run_script(script, **environment):
    prelude = "import jax, jax.numpy as jnp, numpy as np, numr_jax as nx\n"
    process = run_python("-c", prelude + textwrap.dedent(script), **environment)
    assert process.returncode == 0, process.stderr
    return process.stdout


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


def test_many_independent_calls_in_one_program_finish():
    rows = list(draw((64, 100_000), "float32"))
    results = jax.jit(lambda rows: [nx.sort(row) for row in rows])(rows)
    np.testing.assert_array_equal(results, np.sort(rows))


def test_calls_from_many_threads():
    rows = draw((32, 100_000), "float32")
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda row: np.asarray(nx.sort(row)), rows))
    np.testing.assert_array_equal(results, np.sort(rows))


@pytest.mark.parametrize(
    ("result", "attributes", "message"),
    [
        (((5,), "float32"), {}, "values do not match"),
        (((4,), "int32"), {}, "values do not match"),
        (((4,), "int8"), {"wanted": 2}, "indices do not match"),
        (((4,), "float32"), {"wanted": 3}, "one bit set per result"),
        (((4,), "float32"), {"trailing": 1}, "too few axes"),
        (((4,), "complex64"), {}, "no kernel for this dtype"),
    ],
)
def test_a_handler_refuses_an_inconsistent_call(result, attributes, message):
    attributes = {"wanted": 1, "trailing": 0, "descending": 0, "workspace": 0, **attributes}
    call = jax.ffi.ffi_call("numr_sort", jax.ShapeDtypeStruct(*result))
    with pytest.raises(Exception, match=f"numr_jax: .*{message}"):
        call(np.zeros(4, np.float32), **{k: np.int64(v) for k, v in attributes.items()}).tolist()


MEMORY_STATUS = """
def status(field):
    return 1024 * next(int(l.split()[1]) for l in open("/proc/self/status") if l.startswith(field))
"""


@linux_only
def test_a_failed_allocation_raises_and_the_process_lives():
    script = """
        import resource
        source = np.random.default_rng(0).random(60_000_000, np.float32)
        x = jnp.asarray(source).block_until_ready()
        nx.argsort(x[:100_000]).block_until_ready()  # starts the threads
        argsort = nx.argsort.lower(x).compile()
        # Room for the 240 MB result, but not for the 480 MB of scratch.
        resource.setrlimit(resource.RLIMIT_AS, (status("VmSize") + 330_000_000, -1))
        try:
            argsort(x).block_until_ready()
        except Exception as error:
            print(error)
        resource.setrlimit(resource.RLIMIT_AS, (-1, -1))
        print(nx.argsort(x[:3] * 0).tolist())
    """
    output = run_script(MEMORY_STATUS + textwrap.dedent(script))
    assert "numr_jax: out of memory" in output
    assert "[0, 1, 2]" in output


@linux_only
@pytest.mark.parametrize(
    ("call", "shape", "dtype", "distribution", "grows"),
    [
        ("nx.sort(x)", (2**23,), "float32", "nested clusters", True),
        ("nx.argsort(x)", (2**23,), "float32", "nested clusters", True),
        ("nx.argsort(x, dtype='int32')", (2**23,), "float64", "cluster", True),
        ("nx.argsort(x, 0, dtype='int32')", (2**22, 2), "float32", "normal", True),
        ("nx.unique(x, True, size=9)", (2**23,), "int32", "any bits", True),
        ("nx.unique(x, False, True, size=9)", (2**23,), "float32", "nested clusters", True),
        ("nx.count_unique(x)", (2**24,), "float32", "cluster", True),
        ("nx.bincount(x, length=2**23)", (2**23,), "int32", "normal", True),
        ("nx.searchsorted(x, x[:2**20])", (2**24,), "int8", "ascending", True),
        ("nx.top_k(x, 10)", (2**25,), "float32", "ascending", False),
        ("nx.top_k(x, 10, axis=0)", (2**23, 4), "float32", "normal", False),
    ],
)
def test_scratch_is_bounded(call, shape, dtype, distribution, grows, tmp_path):
    """By a few megabytes per thread and, if it `grows`, twice the input and output together."""
    x = draw(shape if grows else (2**20,), dtype, distribution)
    np.save(tmp_path / "x.npy", np.repeat(x, np.prod(shape) // x.size).reshape(shape))
    script = f"""
        jax.config.update("jax_enable_x64", {dtype == "float64"})
        x = jnp.array(np.load({str(tmp_path / "x.npy")!r})).block_until_ready()
        compiled = jax.jit(lambda x: {call}).lower(x).compile()
        open("/proc/self/clear_refs", "w").write("5")
        before = status("VmRSS")
        output = sum(y.nbytes for y in jax.tree.leaves(jax.block_until_ready(compiled(x))))
        print(status("VmHWM") - before - output, x.nbytes + output)
    """
    scratch, arrays = map(int, run_script(MEMORY_STATUS + textwrap.dedent(script)).split())
    assert scratch <= (2 * arrays if grows else 0) + os.cpu_count() * 3e6 + 1e6
