"""Times the WebGPU convolutions: the shaders alone, and whole calls against the CPU."""

import argparse
import math
import re
import statistics
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any
from unittest import mock

import jax
import numpy as np
from wgpu.backends.wgpu_native import lib

import numr_jax as nx
from benchmarks.convolution import Conv
from numr_jax._timing import median_seconds
from numr_jax.webgpu import _lowering
from numr_jax.webgpu._adapter import describe_adapter, request_adapter
from numr_jax.webgpu._device import Device

_MOST_TIMESTAMPS = 4096  # in a query set
_REPEATS = 7
_TOLERANCE = 1e-4  # on the relative L2 distance from our CPU kernels' results

_LAYER = (256, 256, 3, 3)
WORKLOADS = [
    *(("dense", Conv((batch, 256, 56, 56), _LAYER)) for batch in (32, 8, 1)),
    ("dense", Conv((1, 256, 14, 14), _LAYER)),
    ("dense", Conv((1, 64, 14, 14), (64, 64, 3, 3))),
    ("dense", Conv((32, 256, 56, 56), _LAYER, channels_last=True)),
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


class TimedDevice(Device):
    """Puts timestamp queries around every dispatch."""

    def __init__(self) -> None:
        device = request_adapter().request_device_sync(required_features=["timestamp-query"])
        super().__init__(device)
        self._queries = device.create_query_set(type="timestamp", count=_MOST_TIMESTAMPS)
        self._ticks = device.create_buffer(
            size=8 * _MOST_TIMESTAMPS, usage="QUERY_RESOLVE|COPY_SRC"
        )
        self._seconds_per_tick = 1e-9 * lib.wgpuQueueGetTimestampPeriod(device.queue._internal)
        self._used = 0

    def _begin_pass(self, encoder: Any) -> Any:
        self._used += 2
        return encoder.begin_compute_pass(
            timestamp_writes={
                "query_set": self._queries,
                "beginning_of_pass_write_index": self._used - 2,
                "end_of_pass_write_index": self._used - 1,
            }
        )

    def shader_seconds(self, call: Callable[[], object]) -> float:
        """The median, over several calls, of the time in all of a call's dispatches."""

        def once() -> float:
            self._used = 0
            with mock.patch.object(_lowering, "get_device", lambda: self):
                jax.block_until_ready(call())
            encoder = self._device.create_command_encoder()
            encoder.resolve_query_set(self._queries, 0, self._used, self._ticks, 0)
            self._device.queue.submit([encoder.finish()])
            ticks = np.frombuffer(self._device.queue.read_buffer(self._ticks), np.int64)
            return self._seconds_per_tick * np.diff(ticks[: self._used])[::2].sum()

        return statistics.median(once() for _ in range(_REPEATS))

    def memory_ceiling(self) -> float:
        """The bytes per second that a shader reads and writes as it copies a large buffer."""
        device, size = self._device, min(4 * self.capacity, 1 << 30)
        source = """
            @group(0) @binding(0) var<storage, read> source: array<vec4f>;
            @group(0) @binding(1) var<storage, read_write> copy: array<vec4f>;
            @compute @workgroup_size(256) fn main(@builtin(global_invocation_id) id: vec3u) {
                copy[id.y * 65536u + id.x] = source[id.y * 65536u + id.x];
            }"""
        module = device.create_shader_module(code=source)
        pipeline = device.create_compute_pipeline(layout="auto", compute={"module": module})
        buffers = [device.create_buffer(size=size, usage="STORAGE") for _ in range(2)]
        entries = [{"binding": i, "resource": {"buffer": b}} for i, b in enumerate(buffers)]
        group = device.create_bind_group(layout=pipeline.get_bind_group_layout(0), entries=entries)

        def copy() -> None:
            encoder = device.create_command_encoder()
            compute = self._begin_pass(encoder)
            compute.set_pipeline(pipeline)
            compute.set_bind_group(0, group)
            compute.dispatch_workgroups(256, size >> 20)
            compute.end()
            device.queue.submit([encoder.finish()])

        return 2 * size / self.shader_seconds(copy)


def _row(label: str, conv: Conv, device: TimedDevice, ceiling: float, budget: float) -> str:
    workload = conv.workload(label)
    arrays = jax.device_put(workload.inputs(), jax.devices("cpu")[0])
    on_webgpu = replace(conv, library=nx.webgpu).workload().ours
    calls = [partial(jax.jit(f), *arrays) for f in (on_webgpu, workload.stock, workload.ours)]
    results = jax.tree.leaves(calls[0]())
    for ours, expected in zip(results, jax.tree.leaves(calls[2]()), strict=True):
        if not np.linalg.norm(ours - expected) < _TOLERANCE * np.linalg.norm(expected):
            raise AssertionError(f"{workload.name}: WebGPU and the CPU disagree")

    passes = 3 if conv.gradients else 1  # each touches x, w and y once
    operations = passes * 2 * results[0].size * math.prod(conv.w[1:])
    moved = passes * sum(array.nbytes for array in (*arrays[:2], results[0]))
    shaders = device.shader_seconds(calls[0])
    webgpu, stock, native = (median_seconds(call, budget) for call in calls)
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
    print(f"{describe_adapter()}; memory ceiling {ceiling / 1e9:.0f} GB/s\n")
    shaders = "shaders, ms | TFLOP/s | of memory ceiling"
    print(f"| workload | GFLOP | {shaders} | call, ms | over stock JAX | over numr_jax |")
    print("| --- " * 8 + "|")
    for label, conv in WORKLOADS:
        if re.search(options.filter, conv.workload(label).name):
            print(_row(label, conv, device, ceiling, options.seconds), flush=True)


if __name__ == "__main__":
    main()
