"""Scratch memory is bounded and given back, and running out of it is an error."""

import os

import numpy as np
import pytest

from tests.data import draw
from tests.processes import linux_only, run_script

pytestmark = [linux_only, pytest.mark.measures_memory]

MEMORY_STATUS = """
def status(field):
    return 1024 * next(int(l.split()[1]) for l in open("/proc/self/status") if l.startswith(field))
"""


@pytest.mark.parametrize(
    ("call", "shape"),
    [
        ("nx.argsort(x)", (2**25,)),
        ("nx.count_unique(x)", (2**26,)),
        ("nx.conv2d(jnp.ones((8, 2048, 24, 24)), x)", (2048, 2048, 3, 3)),
        ("nx.det(x)", (8192, 8192)),
    ],
)
def test_a_failed_allocation_raises_and_the_process_lives(call, shape):
    script = f"""
        import resource
        x = jnp.array(np.random.default_rng(0).random({shape}, np.float32)).block_until_ready()
        nx.argsort(np.arange(1e5)).block_until_ready()  # starts the threads
        compiled = jax.jit(lambda x: {call}).lower(x).compile()
        # Room for the result and 100 MB, while each of these needs over 250 MB of scratch.
        room = compiled.memory_analysis().output_size_in_bytes + 100_000_000
        resource.setrlimit(resource.RLIMIT_AS, (status("VmSize") + room, -1))
        try:
            compiled(x).block_until_ready()
        except Exception as error:
            print(error)
        resource.setrlimit(resource.RLIMIT_AS, (-1, -1))
        print(nx.argsort(np.zeros(3)).tolist())
    """
    output = run_script(script, MEMORY_STATUS)
    assert "RESOURCE_EXHAUSTED: numr_jax: out of memory" in output
    assert "[0, 1, 2]" in output


def test_memory_is_flat_over_many_calls():
    """A leak of one smallest allocation in each call of one kernel would add 3 MB."""
    script = """
        from tests.ops import NATIVE_OPS, gradient_of

        ops = {op.target: op for op in NATIVE_OPS}
        calls = [(op.ours, op.inputs()) for op in ops.values()]
        conv = ops["numr_conv"]
        calls.append((gradient_of(conv.ours, conv.inputs()), conv.inputs()))
        functions, inputs = zip(*calls)
        run_all = jax.jit(lambda inputs: [f(*xs) for f, xs in zip(functions, inputs)])
        for count in (5_000, 100_000):
            before = status("VmRSS")
            for _ in range(count):
                jax.block_until_ready(run_all(inputs))
        print(status("VmRSS") - before)
    """
    assert int(run_script(script, MEMORY_STATUS)) < 2e6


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
        (
            "nx.conv1d(x, x[None, :, :3], dilation=2**23)",
            (1, 2**24 + 2**20),
            "float16",
            "normal",
            False,
        ),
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
    scratch, arrays = map(int, run_script(script, MEMORY_STATUS).split())
    assert scratch <= (2 * arrays if grows else 0) + os.cpu_count() * 3e6 + 1e6
