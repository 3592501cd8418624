"""Emits the custom call of a kernel, in the form that XLA can partition over its batch axes.

XLA's batch partitioner sets two conditions:

- Batch axes come first. On several devices, trailing ones are therefore transposed to the front.
- It cuts every operand as the first one is cut, which would corrupt a shared one. So
  a shared axis is therefore widened from 1 to the number of devices, so that every shard receives
  whole copies, and handlers read any one of them. The first operand's copies must also follow the
  batch's own sharding, so their number is a factor of the batch axis.
"""

import math
from collections.abc import Mapping, Sequence
from itertools import count
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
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
    attributes: Mapping[str, int],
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

    def batch_first(ndim: int) -> list[int]:
        leading = batch_rank - trailing
        return [*range(leading), *range(ndim - trailing, ndim), *range(leading, ndim - trailing)]

    avals = tuple(_permute(aval, batch_first(aval.ndim)) for aval in results)
    outputs = _custom_call.bind(
        *(
            _widen(x.transpose(batch_first(x.ndim)), avals[0], batch_rank, partitions, leads=i == 0)
            for i, x in enumerate(operands)
        ),
        target=target,
        results=avals,
        batch_rank=batch_rank,
        attributes=(*{**attributes, "trailing": 0, "partitions": partitions}.items(),),
    )
    return [output.transpose(np.argsort(batch_first(output.ndim)).tolist()) for output in outputs]


def _widen(
    operand: jax.Array, result: ShapedArray, batch_rank: int, partitions: int, leads: bool
) -> jax.Array:
    """Gives each shard of the result whole copies of what it shares in `operand`."""
    spec, mesh = result.sharding.spec[:batch_rank], result.sharding.mesh
    shape = list(operand.shape)
    for axis, full in enumerate(result.shape[:batch_rank]):
        uncut = is_symbolic_dim(full) or (mesh.are_all_axes_explicit and not spec[axis])
        if shape[axis] != full and not uncut:
            common = math.gcd(full, partitions)
            shape[axis] = common if leads and common > 1 and full else min(full, partitions)
    sharding = result.sharding.update(spec=jax.P(*spec)) if any(spec) else None
    return jnp.broadcast_to(operand, shape, out_sharding=sharding)


def _permute(aval: ShapedArray, order: Sequence[int]) -> ShapedArray:
    spec = jax.P(*(aval.sharding.spec[axis] for axis in order))
    shape = tuple(aval.shape[axis] for axis in order)
    return aval.update(shape=shape, sharding=aval.sharding.update(spec=spec))


def _sharding_rule(operands: Sequence[Any], results: Sequence[Any], batch_rank: int) -> Any:
    """Tells Shardy that whole batch axes correspond, and that no other axis may be cut."""
    names = (chr(ord("i") + i) if i <= 17 else f"z_{i - 17}" for i in count())
    sizes: dict[str, int] = {}

    def factor(size: int) -> str:
        sizes[name := next(names)] = size
        return name

    # A batch axis is the product of the first operand's axis and, if that is shorter, a remainder.
    batch = results[0].shape[:batch_rank]
    pairs = list(zip(operands[0].shape, batch, strict=False))
    leaders = [factor(size) if size > 1 and full % size == 0 else "" for size, full in pairs]
    wholes = [
        leader + (factor(full // sizes.get(leader, 1)) if sizes.get(leader) != full else "")
        for leader, full in zip(leaders, batch, strict=True)
    ]
    shardable = set(sizes)

    def factors(aval: ShapedArray, position: int) -> str:
        axes = [
            factor(size) if axis >= batch_rank
            else wholes[axis] if size == batch[axis]
            else (position == 0 and leaders[axis]) or factor(size)
            for axis, size in enumerate(aval.shape)
        ]  # fmt: skip
        return f"[{', '.join(axes)}]"

    arrays = [factors(aval, position) for position, aval in enumerate((*operands, *results))]
    mapping = f"({', '.join(arrays[: len(operands)])})->({', '.join(arrays[len(operands) :])})"
    listed = ", ".join(f"{name}={size}" for name, size in sizes.items())
    whole = ", ".join(name for name in sizes if name not in shardable)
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
    attributes: Sequence[tuple[str, int]],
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
