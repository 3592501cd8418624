"""The convolution kernels' lowering for WebGPU: a call back to the host, which runs the shaders.

Nothing that a callback reaches may use JAX, whose threads can all be waiting for callbacks. That
rules out `jax.pure_callback`, which puts its arguments on a device.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from jax.interpreters import mlir

from numr_jax._conv_geometry import Geometry
from numr_jax._conv_kernels import TARGETS, Passes
from numr_jax._ffi_call import call_target, partition_count
from numr_jax._kernel import Kernel
from numr_jax.webgpu._adapter import get_device
from numr_jax.webgpu._exit import finish_programs_at_exit
from numr_jax.webgpu._host_copy import prefer_huge_pages
from numr_jax.webgpu._pieces import cut_into_pieces
from numr_jax.webgpu._problem import state_problem

_LONGEST_AXIS = 2**30  # with its padding, so that positions fit the shaders' 32 bits

# XLA still treats callbacks of others as before, as they do not name any batch axes.
jax.ffi.register_ffi_target_as_batch_partitionable("xla_buffer_python_cpu_callback")


class _WebGpuKernel(Kernel):
    def __init__(self, name: str, **rules: Any) -> None:
        self._result = next(array for array, target in TARGETS.items() if target == name)
        super().__init__(f"webgpu_{name}", **rules)

    def __call__(self, *operands: jax.Array, **params: Any) -> list[Any]:
        _check(params["geometry"], [params["dtype"], *(operand.dtype for operand in operands)])
        return super().__call__(*operands, **params)

    def obstacle(self, equation: Any, platform: str) -> None:
        """The shaders run whichever platform holds the arrays."""

    def _register_lowerings(self) -> None:
        for platform in (None, "cpu"):
            rule = partial(self._lower, platform)
            mlir.register_lowering(self.primitive, rule, platform=platform)

    def _lower(self, platform: str | None, ctx: Any, *values: Any, **params: Any) -> Any:
        if any(aval.size == 0 for aval in (*ctx.avals_in, *ctx.avals_out)):  # nothing to multiply
            return mlir.lower_fun(self._stock)(ctx, *values, **params)
        finish_programs_at_exit()
        lower = self._lower_in_place if platform == "cpu" else self._lower_with_copies
        return lower(ctx, *values, **params)

    def _lower_in_place(self, ctx: Any, *values: Any, **params: Any) -> Any:
        """The callback works on XLA's own buffers, and on each device's part of a sharded batch."""
        call = partial(
            call_target,
            partial(_buffer_callback, partial(_run_pass, self._result, params["geometry"])),
            results=ctx.avals_out,
            batch_rank=self._batch_rank(ctx.avals_in[0], params),
            partitions=partition_count(ctx),
            attributes={"contracted": params.get("contracted", 0)},
            on_cuda=False,
        )
        return mlir.lower_fun(jax.named_call(call, name=self.primitive.name))(ctx, *values)

    def _lower_with_copies(self, ctx: Any, *values: Any, geometry: Geometry, **_: Any) -> Any:
        """From an accelerator, JAX brings the operands to the host and takes the result back."""
        (aval,) = ctx.avals_out

        def callback(*operands: np.ndarray) -> list[np.ndarray]:
            result = np.empty(aval.shape, aval.dtype)
            _run_pass(self._result, geometry, result, *operands)
            return [result]

        avals = ctx.avals_in, ctx.avals_out
        return mlir.emit_python_callback(
            ctx, callback, None, values, *avals, has_side_effect=False, returns_token=False
        )[0]


def _buffer_callback(run: Callable[..., None], extra_attributes: Mapping[str, Any]) -> Any:
    """Stands in for `jax.ffi.ffi_lowering`."""

    def callback(_: Any, results: Sequence[Any], *operands: Any) -> None:
        run(*map(np.asarray, (*results, *operands)))

    def lower(ctx: Any, *values: Any, **_: Any) -> Any:
        (result,) = mlir.lower_fun(buffer_callback(callback, list(ctx.avals_out)))(ctx, *values)
        for name, attribute in extra_attributes.items():
            result.owner.attributes[name] = attribute
        return [result]

    return lower


def _run_pass(name: str, geometry: Geometry, result: np.ndarray, *operands: np.ndarray) -> None:
    prefer_huge_pages(result)
    device = get_device()
    device.run(cut_into_pieces(state_problem(name, geometry), operands, result, device.capacity))


def _check(geometry: Geometry, dtypes: Sequence[np.dtype]) -> None:
    """Refuses while tracing what the shaders cannot do."""
    if np.float64 in dtypes:
        raise TypeError(
            "WebGPU has no float64: cast the arrays to float32, or use numr_jax's own convolutions"
        )
    capacity = get_device().capacity
    shapes = {
        "one input image": geometry.x_shape,
        "the weights": geometry.w_shape,
        "one output image": geometry.y_shape,
    }
    for name, shape in shapes.items():
        if math.prod(shape) > capacity:
            raise ValueError(
                f"{name}, of shape {shape}, would take {4 * math.prod(shape):,} bytes in float32,"
                f" and this WebGPU adapter binds at most {4 * capacity:,}: split the convolution"
                " by rows or channels, or use numr_jax's own convolutions"
            )
    for axis in (geometry.rows, geometry.columns):
        length = axis._replace(low=abs(axis.low), high=abs(axis.high)).padded
        if length >= _LONGEST_AXIS:
            raise ValueError(
                "on WebGPU an axis must be shorter than 2**30 with its padding and lhs_dilation;"
                f" got {length}. Use numr_jax's own convolutions"
            )


WEBGPU = Passes(_WebGpuKernel)
