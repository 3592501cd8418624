"""Runs the pieces of a call on a WebGPU device, and keeps its pipelines and buffers.

Data passes through staging buffers that stay allocated. There are two for each direction, so the
host fills the next piece's and empties the last one's while the device works on the current one.
"""

import functools
import threading
from collections.abc import Iterable
from typing import Any

import numpy as np

from numr_jax.webgpu._host_copy import copy
from numr_jax.webgpu._pieces import Piece
from numr_jax.webgpu._problem import ceil_div
from numr_jax.webgpu._shaders import Dispatch
from numr_jax.webgpu._source import Shader

MOST_PIPELINES = 256  # each of a network's distinct layers needs up to three
MOST_IDLE_BYTES = 512 << 20  # every piece of the usual size fits; a larger image's buffers go

_BYTES = 4  # of an element
_LEAST_BUFFER_SIZE = 1 << 10  # elements
_STORAGE = "STORAGE|COPY_SRC|COPY_DST"
_UPLOAD = "MAP_WRITE|COPY_SRC"
_DOWNLOAD = "MAP_READ|COPY_DST"


class Device:
    """Calls from several threads take turns."""

    def __init__(self, device: Any) -> None:
        self._device, limits = device, device.limits
        # The elements in one binding. One staging buffer takes all four inputs of a piece, and
        # the shaders' 32-bit offsets need room to overshoot.
        sizes = limits["max-storage-buffer-binding-size"], limits["max-buffer-size"] // 4, 2**31
        self.capacity: int = min(sizes) // _BYTES
        self._most_workgroups: int = limits["max-compute-workgroups-per-dimension"]
        kinds = ["read-only-storage"] * 4 + ["storage"]  # as in bindings.wgsl
        self._layout = device.create_bind_group_layout(
            entries=[
                {"binding": i, "visibility": "COMPUTE", "buffer": {"type": kind}}
                for i, kind in enumerate(kinds)
            ]
        )
        self._pipeline = functools.lru_cache(MOST_PIPELINES)(self._compile)
        self._buffers: dict[str, Any] = {}
        self._bind_groups: dict[tuple[str, ...], Any] = {}
        self._mappings: list[Any] = []  # the promises of those that are under way
        self._turn = threading.Lock()

    @property
    def bytes_held(self) -> int:
        return sum(buffer.size for buffer in self._buffers.values())

    def run(self, pieces: Iterable[Piece]) -> None:
        with self._turn:
            try:
                self._run(pieces)
            except BaseException:
                self._release_buffers()  # whose states are now unknown
                raise
            if self.bytes_held > MOST_IDLE_BYTES:
                self._release_buffers()

    def _run(self, pieces: Iterable[Piece]) -> None:
        last = None
        for number, piece in enumerate(pieces):
            side = number % 2
            commands = self._encode(piece, side)
            if last:
                self._wait_for(last, 1 - side)
            self._device.queue.submit([commands])
            if last:
                self._download(last, 1 - side)
            last = piece
        if last:
            self._wait_for(last, side)
            self._download(last, side)

    def _encode(self, piece: Piece, side: int) -> Any:
        encoder = self._device.create_command_encoder()
        self._upload(encoder, piece.uploads, side)
        for dispatch in piece.dispatches:
            result = self._buffer(dispatch.result, dispatch.result_size)
            if dispatch.clears:
                encoder.clear_buffer(result, 0, dispatch.result_size * _BYTES)
            self._dispatch(encoder, dispatch)
        if piece.download is not None:
            size = piece.download.size
            staging = self._buffer(f"download {side}", size, _DOWNLOAD)
            encoder.copy_buffer_to_buffer(self._buffers["result"], 0, staging, 0, size * _BYTES)
        return encoder.finish()

    def _upload(self, encoder: Any, arrays: dict[str, np.ndarray], side: int) -> None:
        sizes = [array.size + array.size % 2 for array in arrays.values()]  # aligned to 8 bytes
        staging = self._buffer(f"upload {side}", sum(sizes), _UPLOAD)
        if staging.map_state == "unmapped":
            self._map((staging, "WRITE"))
        # The public `write_mapped` holds the GIL as it copies, which triples the upload's time.
        mapped = np.frombuffer(staging._experimental_get_mapped_range(), np.float32)
        start = 0
        for (name, array), size in zip(arrays.items(), sizes, strict=True):
            part = mapped[start : start + array.size]
            copy(part.view(np.uint32) if name == "launch" else part, array.reshape(-1))
            target = self._buffer(name, array.size)
            encoder.copy_buffer_to_buffer(staging, start * _BYTES, target, 0, array.size * _BYTES)
            start += size
        staging.unmap()

    def _dispatch(self, encoder: Any, dispatch: Dispatch) -> None:
        names = ("launch", dispatch.first, "second", "bias", dispatch.result)
        buffers = [self._buffer(name, 1) for name in names]
        if names not in self._bind_groups:
            entries = [{"binding": i, "resource": {"buffer": b}} for i, b in enumerate(buffers)]
            self._bind_groups[names] = self._device.create_bind_group(
                layout=self._layout, entries=entries
            )
        pipeline = self._pipeline(dispatch.shader)
        height = ceil_div(dispatch.workgroups, self._most_workgroups)
        compute = self._begin_pass(encoder)
        compute.set_pipeline(pipeline)
        compute.set_bind_group(0, self._bind_groups[names])
        compute.dispatch_workgroups(ceil_div(dispatch.workgroups, height), height)
        compute.end()

    def _begin_pass(self, encoder: Any) -> Any:
        """The benchmark overrides this, to add timestamp queries."""
        return encoder.begin_compute_pass()

    def _wait_for(self, piece: Piece, side: int) -> None:
        """Maps the piece's staging buffers: one to be read, the other for a later piece."""
        reads = [] if piece.download is None else [(self._buffers[f"download {side}"], "READ")]
        self._map(*reads, (self._buffers[f"upload {side}"], "WRITE"))

    def _download(self, piece: Piece, side: int) -> None:
        if piece.download is None:
            return
        staging, target = self._buffers[f"download {side}"], piece.download.reshape(-1)
        copy(target, np.frombuffer(staging.read_mapped(copy=False), np.float32, target.size))
        staging.unmap()

    def _map(self, *requests: tuple[Any, str]) -> None:
        """Waits for these mappings, and for any that an interrupt left behind."""
        for buffer, mode in requests:
            self._mappings.append(buffer.map_async(mode))
        while self._mappings:
            promise = self._mappings[-1]
            try:
                promise.sync_wait()
            except RuntimeError:
                self._mappings.pop()
                raise
            self._mappings.pop()

    def _buffer(self, name: str, size: int, usage: str = _STORAGE) -> Any:
        """The buffer of that name. If it must grow to hold `size`, it loses its contents."""
        if name not in self._buffers or self._buffers[name].size < size * _BYTES:
            # Rounding up to a quarter of a doubling spares slowly growing calls most allocations.
            unit = max(1 << max(size.bit_length() - 3, 0), _LEAST_BUFFER_SIZE)
            size = min(ceil_div(size, unit) * unit, max(size, self.capacity))
            self._buffers[name] = self._device.create_buffer(size=size * _BYTES, usage=usage)
            self._bind_groups.clear()
        return self._buffers[name]

    def _release_buffers(self) -> None:
        buffers, self._buffers, self._bind_groups = self._buffers, {}, {}
        self._map()
        for buffer in buffers.values():
            buffer.destroy()

    def _compile(self, shader: Shader) -> Any:
        return self._device.create_compute_pipeline(
            layout=self._device.create_pipeline_layout(bind_group_layouts=[self._layout]),
            compute={
                "module": self._device.create_shader_module(code=shader.source()),
                "entry_point": "main",
            },
        )
