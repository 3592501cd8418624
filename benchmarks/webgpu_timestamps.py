"""Times shaders by timestamp queries, at the GPU's working clock.

A GPU that mostly waits for transfers lowers its clock: shaders on an idling H100 took five times as
long. So each timed dispatch follows a spin of arithmetic, whose own time shows what the clock is.
"""

import statistics
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import jax
import numpy as np
from wgpu.backends.wgpu_native import lib

from numr_jax.webgpu import _lowering
from numr_jax.webgpu._adapter import request_adapter
from numr_jax.webgpu._device import Device

_MOST_TIMESTAMPS = 4096  # in a query set
_SAMPLES = 5
_SPIN_SECONDS = 5e-3  # about as long as the host takes over a piece
_PATIENCE_SECONDS = 1.5  # for the clock to rise
_WORKING_CLOCK = 0.85  # of the fastest seen

_SPIN_OPERATIONS = 256 * 128 * 64 * 8  # of a workgroup: threads, turns, statements, operations
_SPIN = f"""
    @group(0) @binding(0) var<storage, read_write> sink: array<vec4f>;
    @compute @workgroup_size(256) fn main(@builtin(local_invocation_index) thread: u32) {{
        let factor = sink[0];
        var a = sink[thread];
        var b = sink[thread + 1u];
        for (var turn = 0u; turn < 128u; turn++) {{
            {"a = fma(a, factor, a); b = fma(b, factor, b);" * 32}
        }}
        if dot(a, b) == 1.0 {{ sink[thread] = a; }}
    }}"""
_COPY = """
    @group(0) @binding(0) var<storage, read> source: array<vec4f>;
    @group(0) @binding(1) var<storage, read_write> copy: array<vec4f>;
    @compute @workgroup_size(256) fn main(@builtin(global_invocation_id) id: vec3u) {
        copy[id.y * 65536u + id.x] = source[id.y * 65536u + id.x];
    }"""


class TimedDevice(Device):
    def __init__(self) -> None:
        device = request_adapter().request_device_sync(required_features=["timestamp-query"])
        super().__init__(device)
        self._queries = device.create_query_set(type="timestamp", count=_MOST_TIMESTAMPS)
        self._ticks = device.create_buffer(
            size=8 * _MOST_TIMESTAMPS, usage="QUERY_RESOLVE|COPY_SRC"
        )
        self._seconds_per_tick = 1e-9 * lib.wgpuQueueGetTimestampPeriod(device.queue._internal)
        self._used = 0
        self.arithmetic_ceiling = 0.0  # operations per second, in the fastest spin so far
        self._sink = device.create_buffer(size=1 << 13, usage="STORAGE|COPY_DST")
        self._spin, self._spin_workgroups = self._plain_shader(_SPIN, self._sink), 1
        for _ in range(_SAMPLES):  # each gets nearer the length that is wanted
            self._time(lambda: self._submit(lambda encoder: self._begin_pass(encoder).end()))
            wanted = int(self.arithmetic_ceiling * _SPIN_SECONDS / _SPIN_OPERATIONS)
            self._spin_workgroups = min(max(wanted, 1), self._most_workgroups)

    def shader_seconds(self, call: Callable[[], object]) -> float:
        """The median, over several calls, of the time in all of a call's dispatches."""
        deadline, samples = time.perf_counter() + _PATIENCE_SECONDS, []
        while len(samples) < _SAMPLES:
            seconds, clock = self._time(call)
            if clock >= _WORKING_CLOCK or time.perf_counter() > deadline:
                samples.append(seconds)
        return statistics.median(samples)

    def memory_ceiling(self) -> float:
        """The bytes per second that a shader reads and writes as it copies a large buffer."""
        megabytes = min(4 * self.capacity >> 20, 1024)
        buffers = [
            self._device.create_buffer(size=megabytes << 20, usage="STORAGE") for _ in range(2)
        ]
        copy = self._plain_shader(_COPY, *buffers)

        def call() -> None:
            self._submit(lambda encoder: copy(self._begin_pass(encoder), 256, megabytes))

        return 2 * (megabytes << 20) / self.shader_seconds(call)

    def _time(self, call: Callable[[], object]) -> tuple[float, float]:
        """The seconds in the call's dispatches, and the clock as a share of the fastest."""
        self._used = 0
        with mock.patch.object(_lowering, "get_device", lambda: self):
            jax.block_until_ready(call())
        self._submit(lambda e: e.resolve_query_set(self._queries, 0, self._used, self._ticks, 0))
        ticks = np.frombuffer(self._device.queue.read_buffer(self._ticks), np.int64, self._used)
        spins, dispatches = self._seconds_per_tick * np.diff(ticks)[::2].reshape(-1, 2).T
        rate = self._spin_workgroups * _SPIN_OPERATIONS / spins.mean()
        self.arithmetic_ceiling = max(self.arithmetic_ceiling, rate)
        return dispatches.sum(), rate / self.arithmetic_ceiling

    def _begin_pass(self, encoder: Any) -> Any:
        self._spin(self._begin_timed_pass(encoder), self._spin_workgroups)
        encoder.clear_buffer(self._sink)  # its barriers keep the next pass from starting early
        return self._begin_timed_pass(encoder)

    def _begin_timed_pass(self, encoder: Any) -> Any:
        self._used += 2
        return encoder.begin_compute_pass(
            timestamp_writes={
                "query_set": self._queries,
                "beginning_of_pass_write_index": self._used - 2,
                "end_of_pass_write_index": self._used - 1,
            }
        )

    def _submit(self, encode: Callable[[Any], None]) -> None:
        encoder = self._device.create_command_encoder()
        encode(encoder)
        self._device.queue.submit([encoder.finish()])

    def _plain_shader(self, source: str, *buffers: Any) -> Callable[..., None]:
        """Returns a function of a compute pass and a grid, which fills that pass."""
        device = self._device
        module = device.create_shader_module(code=source)
        pipeline = device.create_compute_pipeline(layout="auto", compute={"module": module})
        entries = [{"binding": i, "resource": {"buffer": b}} for i, b in enumerate(buffers)]
        group = device.create_bind_group(layout=pipeline.get_bind_group_layout(0), entries=entries)

        def dispatch(compute: Any, *grid: int) -> None:
            compute.set_pipeline(pipeline)
            compute.set_bind_group(0, group)
            compute.dispatch_workgroups(*grid)
            compute.end()

        return dispatch
