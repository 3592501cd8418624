"""Times the WebGPU convolutions: the shaders alone, and whole calls against the CPU."""

import argparse
import math
import re
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp

import numr_jax as nx
from benchmarks.convolution import Conv
from benchmarks.webgpu_timestamps import TimedDevice
from numr_jax._timing import median_seconds
from numr_jax.webgpu._adapter import describe_adapter

_LONG_SECONDS = 0.4  # a call that takes longer is timed once
_LAYER = (256, 256, 3, 3)
WORKLOADS = [
    *(("dense", Conv((batch, 256, 56, 56), _LAYER)) for batch in (32, 8, 1)),
    *(("dense", Conv((1, 256, side, side), _LAYER)) for side in (28, 14)),
    ("dense", Conv((1, 64, 14, 14), (64, 64, 3, 3))),
    ("dense", Conv((32, 256, 56, 56), _LAYER, channels_last=True)),
    ("dense", Conv((8, 256, 56, 56), _LAYER, "bfloat16")),
    ("dense", Conv((8, 256, 56, 56), _LAYER, gradients=True)),
    ("dense", Conv((32, 128, 28, 28), (256, 128, 3, 3), stride=2, gradients=True)),
    ("dense", Conv((32, 64, 56, 56), (64, 64, 3, 3), channels_last=True)),
    ("stem", Conv((32, 3, 224, 224), (64, 3, 7, 7), stride=2)),
    ("pointwise", Conv((32, 256, 28, 28), (128, 256, 1, 1))),
    ("grouped", Conv((32, 256, 28, 28), (256, 8, 3, 3))),
    ("depthwise", Conv((32, 256, 56, 56), (256, 1, 3, 3))),
    ("depthwise", Conv((32, 256, 56, 56), (256, 1, 3, 3), channels_last=True)),
    ("depthwise", Conv((16, 96, 112, 112), (96, 1, 3, 3), stride=2, channels_last=True)),
    ("depthwise", Conv((24, 96, 56, 56), (96, 1, 7, 7), channels_last=True)),
    ("depthwise", Conv((8, 256, 56, 56), (256, 1, 3, 3), channels_last=True, gradients=True)),
    ("depthwise", Conv((4, 2048, 2048), (2048, 1, 4), causal=True)),
]


def _call_seconds(call: Callable[[], object], budget: float) -> float:
    start = time.perf_counter()
    jax.block_until_ready(call())
    seconds = time.perf_counter() - start
    return seconds if seconds > _LONG_SECONDS else median_seconds(call, budget)


def _row(label: str, conv: Conv, device: TimedDevice, ceiling: float, budget: float) -> str:
    workload = conv.workload(label)
    arrays = jax.device_put(workload.inputs(), jax.devices("cpu")[0])
    on_webgpu = replace(conv, library=nx.webgpu).workload().ours
    functions = on_webgpu, workload.stock, workload.ours
    calls = [partial(jax.jit(f).lower(*arrays).compile(), *arrays) for f in functions]
    results = jax.tree.leaves(calls[0]())
    for ours, expected in zip(results, jax.tree.leaves(calls[2]()), strict=True):
        error, size = (
            jnp.linalg.norm(a.astype(float).ravel()) for a in (ours - expected, expected)
        )
        if not error < workload.tolerance * size:
            raise AssertionError(f"{workload.name}: WebGPU and the CPU disagree")

    passes = 3 if conv.gradients else 1  # each touches x, w and y once
    operations = passes * 2 * results[0].size * math.prod(conv.w[1:])
    moved = passes * 4 * sum(array.size for array in (*arrays[:2], results[0]))
    webgpu, stock, native = (_call_seconds(call, budget) for call in calls)
    shaders = device.shader_seconds(calls[0])
    cells = [
        workload.name,
        f"{operations / 1e9:.3g}",
        f"{1e3 * shaders:.3g}",
        f"{operations / shaders / 1e12:.3g}",
        f"{moved / shaders / ceiling:.0%}",
        f"{1e3 * webgpu:.3g}",
        *(f"{seconds / webgpu:.2g}x" for seconds in (stock, native)),
    ]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.webgpu", description=__doc__)
    parser.add_argument("filter", nargs="?", default="", help="regular expression for the name")
    parser.add_argument("--seconds", type=float, default=0.3, help="to time each library for")
    options = parser.parse_args()

    device = TimedDevice()
    ceiling = device.memory_ceiling()
    print(describe_adapter())
    print(f"ceilings: {device.arithmetic_ceiling / 1e12:.3g} TFLOP/s, {ceiling / 1e9:.0f} GB/s\n")
    shaders = "shaders, ms | TFLOP/s | of memory ceiling"
    print(f"| workload | GFLOP | {shaders} | call, ms | over stock JAX | over numr_jax |")
    print("| --- " * 8 + "|")
    for label, conv in WORKLOADS:
        if re.search(options.filter, conv.workload(label).name):
            print(_row(label, conv, device, ceiling, options.seconds), flush=True)


if __name__ == "__main__":
    main()
