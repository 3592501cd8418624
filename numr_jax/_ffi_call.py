"""Emits the custom call of a kernel, in the form that XLA can partition over its batch axes.

XLA's batch partitioner sets two conditions:

- Batch axes come first. On several devices, trailing ones are therefore transposed to the front.
- It cuts every operand as the first one is cut, which would corrupt a shared one. A shared axis is
  therefore widened from 1 to the number of devices, so each shard receives whole copies however
  it is cut. Handlers read any one of them.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import count
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.export import is_symbolic_dim
from jax.extend.core import Primitive
from jax.extend.mlir import ir, lower_with_sharding_in_types
from jax.interpreters import mlir

from numr_jax._contraction import is_uncut, sum_slices
from numr_jax._cuda import workspace_per_item

# An FFI target's name, or a stand-in for `jax.ffi.ffi_lowering` that is bound to some other call.
type Target = str | Callable[..., Any]


def partition_count(ctx: mlir.LoweringRuleContext) -> int:
    """The number of devices that XLA may spread the operation over."""
    context: Any = ctx.module_context.axis_context
    if isinstance(context, mlir.SPMDAxisContext):  # shard_map has already cut its manual axes
        sizes = context.mesh.shape
        return math.prod(sizes[name] for name in sizes if name not in context.manual_axes)
    return context.num_devices


def call_target(
    target: Target,
    *operands: jax.Array,
    results: Sequence[Any],
    batch_rank: int,
    partitions: int,
    attributes: Mapping[str, Any],
    on_cuda: bool,
) -> Sequence[jax.Array]:
    """Calls `target`. Of the batch axes, as many as the attribute `trailing` come last."""
    if attributes.get("vector"):
        # An axis of size 1 costs a copy of the result, and slows XLA's loops beside it threefold.
        a, b, *rest = operands
        (x,) = call_target(
            target,
            *(a, b.squeeze(-1), *rest),
            results=[_with_axes(aval, range(aval.ndim - 1)) for aval in results],
            batch_rank=batch_rank,
            partitions=partitions,
            attributes={name: value for name, value in attributes.items() if name != "vector"},
            on_cuda=on_cuda,
        )
        return [lax.expand_dims(x, [x.ndim])]
    emit = partial(_emit, target, partitions=partitions, on_cuda=on_cuda)
    if partitions == 1:
        return emit(*operands, results=results, batch_rank=0, attributes=attributes)
    call = partial(_call_batch_first, emit, partitions=partitions, attributes=attributes)
    if contracted := attributes.get("contracted"):
        return sum_slices(call, operands, results, batch_rank, partitions, contracted)
    if all(array.ndim == batch_rank for array in (*operands, *results)):
        # Before JAX 0.12, the partitioner gathers a call that has nothing but batch axes.
        columns = call(
            *(operand[..., None] for operand in operands),
            results=[aval.update(shape=(*aval.shape, 1)) for aval in results],
            batch_rank=batch_rank,
        )
        return [column[..., 0] for column in columns]
    return call(*operands, results=results, batch_rank=batch_rank)


def _call_batch_first(
    emit: Callable[..., Sequence[jax.Array]],
    *operands: jax.Array,
    results: Sequence[ShapedArray],
    batch_rank: int,
    partitions: int,
    attributes: Mapping[str, Any],
) -> list[jax.Array]:
    trailing = attributes.get("trailing", 0)

    def batch_first(ndim: int) -> list[int]:
        leading = batch_rank - trailing
        return [*range(leading), *range(ndim - trailing, ndim), *range(leading, ndim - trailing)]

    avals = [_with_axes(aval, batch_first(aval.ndim)) for aval in results]
    first, *rest = (
        _widen(x.transpose(batch_first(x.ndim)), avals[0], batch_rank, partitions) for x in operands
    )
    outputs = emit(
        # As a new value, it is free to take on the sharding of the others.
        lax.optimization_barrier(first) if rest else first,
        *rest,
        results=avals,
        batch_rank=batch_rank,
        attributes={**attributes, "trailing": 0, "partitions": partitions},
    )
    return [output.transpose(np.argsort(batch_first(output.ndim)).tolist()) for output in outputs]


def _emit(
    target: Target,
    *operands: jax.Array,
    results: Sequence[ShapedArray],
    batch_rank: int,
    partitions: int,
    attributes: Mapping[str, Any],
    on_cuda: bool,
) -> Sequence[jax.Array]:
    """On CUDA, a workspace is one more result, which is cut like the others."""
    workspace = []
    if on_cuda and isinstance(target, str):
        types = list(map(jax.typeof, operands))
        size = workspace_per_item(target, types, results, attributes, batch_rank, partitions)
        attributes = {**attributes, "workspace": size > 0}
        if size:
            model = results[0]
            sharding = model.sharding.update(spec=jax.P(*model.sharding.spec[:batch_rank], None))
            shape = (*model.shape[:batch_rank], size)
            workspace = [model.update(shape=shape, dtype=np.dtype(np.uint8), sharding=sharding)]
    return _custom_call.bind(
        *operands,
        target=target,
        results=(*results, *workspace),
        batch_rank=batch_rank,
        attributes=(*attributes.items(),),
    )[: len(results)]


def _widen(operand: jax.Array, result: ShapedArray, batch_rank: int, partitions: int) -> jax.Array:
    """Gives each shard of the result whole copies of what it shares in `operand`."""
    spec, mesh = result.sharding.spec[:batch_rank], result.sharding.mesh
    shape = list(operand.shape)
    for axis, full in enumerate(result.shape[:batch_rank]):
        if shape[axis] != full and not is_uncut(full, spec[axis], mesh):
            shape[axis] = min(full, partitions)
    sharding = result.sharding.update(spec=jax.P(*spec)) if any(spec) else None
    return jnp.broadcast_to(operand, shape, out_sharding=sharding)


def _with_axes(aval: ShapedArray, order: Sequence[int]) -> ShapedArray:
    spec = jax.P(*(aval.sharding.spec[axis] for axis in order))
    shape = tuple(aval.shape[axis] for axis in order)
    return aval.update(shape=shape, sharding=aval.sharding.update(spec=spec))


def _sharding_rule(operands: Sequence[Any], results: Sequence[Any], batch_rank: int) -> Any:
    """Tells Shardy that the batch axes correspond, and that no other axis may be cut."""
    names = (chr(ord("i") + i) if i <= 17 else f"z_{i - 17}" for i in count())
    sizes = {next(names): size for size in results[0].shape[:batch_rank]}
    batch = list(sizes)

    def factors(aval: ShapedArray) -> str:
        own = {next(names): size for size in aval.shape[batch_rank:]}
        sizes.update(own)
        return f"[{', '.join([*batch, *own])}]"

    mapping = "->".join(f"({', '.join(map(factors, avals))})" for avals in (operands, results))
    listed = ", ".join(f"{name}={size}" for name, size in sizes.items())
    whole = ", ".join(name for name in sizes if name not in batch)
    return ir.Attribute.parse(
        f"#sdy.op_sharding_rule<{mapping} {{{listed}}}"
        + (f" need_replication={{{whole}}}" if whole else "")
        + ", custom>"
    )


def _lower(
    ctx: mlir.LoweringRuleContext,
    *values: Any,
    target: Target,
    results: Sequence[ShapedArray],
    batch_rank: int,
    attributes: Sequence[tuple[str, Any]],
) -> list[Any]:
    operands: Sequence[Any] = ctx.avals_in
    sizes = [size for aval in (*operands, *results) for size in aval.shape]
    partitioning = {}
    if batch_rank and not any(is_symbolic_dim(size) or size == 0 for size in sizes):
        partitioning = {
            "mhlo.frontend_attributes": mlir.ir_attribute({"num_batch_dims": str(batch_rank)}),
            "sdy.sharding_rule": _sharding_rule(operands, results, batch_rank),
        }
    lowering = partial(jax.ffi.ffi_lowering, target) if isinstance(target, str) else target
    outputs = lowering(extra_attributes=partitioning)(
        ctx, *values, **{name: np.int64(value) for name, value in attributes}
    )
    return [
        lower_with_sharding_in_types(ctx, output, aval)
        for output, aval in zip(outputs, results, strict=True)
    ]


# It exists only inside the lowering of a kernel, so it needs no rules for transformations.
_custom_call = Primitive("numr_custom_call")
_custom_call.multiple_results = True
_custom_call.def_abstract_eval(lambda *operands, results, **params: results)
mlir.register_lowering(_custom_call, _lower)
