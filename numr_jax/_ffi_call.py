"""Emits the custom call of a kernel, in the form that XLA can partition over its batch axes.

XLA's batch partitioner sets two conditions:

- Batch axes come first. On several devices, trailing ones are therefore transposed to the front.
- It cuts every operand as the first one is cut, which would corrupt a shared one. A shared axis is
  therefore widened from 1 to the number of devices, so each shard receives whole copies however
  it is cut. Handlers read any one of them.
"""

import math
from collections.abc import Mapping, Sequence
from itertools import chain, count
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

import numr_jax._library  # noqa: F401  (registers the targets)


def partition_count(ctx: mlir.LoweringRuleContext) -> int:
    """The number of devices that XLA may spread the operation over."""
    context: Any = ctx.module_context.axis_context
    if isinstance(context, mlir.SPMDAxisContext):  # shard_map has already cut its manual axes
        sizes = context.mesh.shape
        return math.prod(sizes[name] for name in sizes if name not in context.manual_axes)
    return context.num_devices


def call_target(
    target: str,
    *operands: jax.Array,
    results: Sequence[Any],
    batch_rank: int,
    partitions: int,
    attributes: Mapping[str, Any],
) -> list[jax.Array]:
    """Calls `target`. Of the batch axes, as many as the attribute `trailing` come last."""
    trailing = attributes.get("trailing", 0)
    if partitions == 1:
        return _custom_call.bind(
            *operands,
            target=target,
            results=tuple(results),
            batch_rank=0,
            attributes=(*attributes.items(),),
        )

    if attributes.get("contracted") and not attributes.get("sliced"):
        return _sum_slices(target, operands, results, batch_rank, partitions, attributes)

    if all(array.ndim == batch_rank for array in (*operands, *results)):
        # JAX 0.10's partitioner gathers a call that has nothing but batch axes.
        columns = call_target(
            target,
            *(operand[..., None] for operand in operands),
            results=[aval.update(shape=(*aval.shape, 1)) for aval in results],
            batch_rank=batch_rank,
            partitions=partitions,
            attributes=attributes,
        )
        return [column[..., 0] for column in columns]

    def batch_first(ndim: int) -> list[int]:
        leading = batch_rank - trailing
        return [*range(leading), *range(ndim - trailing, ndim), *range(leading, ndim - trailing)]

    avals = tuple(_permute(aval, batch_first(aval.ndim)) for aval in results)
    first, *rest = (
        _widen(x.transpose(batch_first(x.ndim)), avals[0], batch_rank, partitions) for x in operands
    )
    outputs = _custom_call.bind(
        # As a new value, it is free to take on the sharding of the others.
        lax.optimization_barrier(first) if rest else first,
        *rest,
        target=target,
        results=avals,
        batch_rank=batch_rank,
        attributes=(*{**attributes, "trailing": 0, "partitions": partitions}.items(),),
    )
    return [output.transpose(np.argsort(batch_first(output.ndim)).tolist()) for output in outputs]


def _sum_slices(
    target: str,
    operands: Sequence[jax.Array],
    results: Sequence[ShapedArray],
    batch_rank: int,
    partitions: int,
    attributes: Mapping[str, Any],
) -> list[jax.Array]:
    """Cuts each contracted axis into a slice per device, and adds the slices' results."""
    axes = range(batch_rank, batch_rank + attributes["contracted"])
    sharding = max((jax.typeof(x).sharding for x in operands), key=lambda s: sum(map(bool, s.spec)))
    names = [sharding.spec[axis] for axis in axes]
    sizes = [operands[0].shape[axis] for axis in axes]

    def count_slices(size: int, name: Any) -> int:
        if _is_uncut(size, name, sharding.mesh):
            return 1
        return math.gcd(size, partitions) if name else min(size, partitions)

    counts = list(map(count_slices, sizes, names))
    extras = [-size % count for size, count in zip(sizes, counts, strict=True)]

    def cut(x: jax.Array) -> jax.Array:
        if any(extra != 0 for extra in extras):  # zeros add nothing to the sums
            x = jnp.pad(
                x,
                [(0, 0)] * batch_rank + [(0, n) for n in extras] + [(0, 0)] * (x.ndim - axes.stop),
            )
        pairs = chain(
            *((count, x.shape[axis] // count) for count, axis in zip(counts, axes, strict=True))
        )
        spec = jax.P(
            *jax.typeof(x).sharding.spec[:batch_rank], *chain(*((name, None) for name in names))
        )
        x = x.reshape(
            *x.shape[:batch_rank],
            *pairs,
            *x.shape[axes.stop :],
            out_sharding=sharding.update(spec=spec) if any(spec) else None,
        )
        return jnp.moveaxis(x, [2 * axis - batch_rank for axis in axes], axes)

    def sliced(aval: ShapedArray) -> ShapedArray:
        spec = jax.P(*aval.sharding.spec[:batch_rank], *names, *aval.sharding.spec[batch_rank:])
        shape = (*aval.shape[:batch_rank], *counts, *aval.shape[batch_rank:])
        dtype = aval.dtype if aval.dtype.itemsize >= 4 else np.dtype(np.float32)  # to round once
        return aval.update(shape=shape, dtype=dtype, sharding=aval.sharding.update(spec=spec))

    parts = call_target(
        target,
        *map(cut, operands),
        results=[sliced(aval) for aval in results],
        batch_rank=axes.stop,
        partitions=partitions,
        attributes={**attributes, "sliced": True},
    )
    return [
        part.sum(tuple(axes)).astype(aval.dtype) for part, aval in zip(parts, results, strict=True)
    ]


def _is_uncut(size: int, mesh_axes: Any, mesh: Any) -> bool:
    """Whether an axis is known to lie whole on every device."""
    return is_symbolic_dim(size) or size == 0 or (mesh.are_all_axes_explicit and not mesh_axes)


def _widen(operand: jax.Array, result: ShapedArray, batch_rank: int, partitions: int) -> jax.Array:
    """Gives each shard of the result whole copies of what it shares in `operand`."""
    spec, mesh = result.sharding.spec[:batch_rank], result.sharding.mesh
    shape = list(operand.shape)
    for axis, full in enumerate(result.shape[:batch_rank]):
        if shape[axis] != full and not _is_uncut(full, spec[axis], mesh):
            shape[axis] = min(full, partitions)
    sharding = result.sharding.update(spec=jax.P(*spec)) if any(spec) else None
    return jnp.broadcast_to(operand, shape, out_sharding=sharding)


def _permute(aval: ShapedArray, order: Sequence[int]) -> ShapedArray:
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
    target: str,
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
    outputs = jax.ffi.ffi_lowering(target, extra_attributes=partitioning)(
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
