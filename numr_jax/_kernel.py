"""The factory that makes a JAX primitive of each FFI target.

Every operand and result of a kernel has the shape ``(*batch, *core)``. The kernel works along the
core axes, whose number is fixed for each operand. All operands have equally many batch axes, and
one of size 1 is shared by the whole batch without being copied. Batching, sharding and dead-code
rules all follow from that.

A kernel that maps one row to rows may also take ``trailing=n``: the last n batch axes then come
after the core axis. That is how a leading axis is reached without a transpose.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.export import is_symbolic_dim
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir, partial_eval, xla
from jax.typing import DTypeLike

from numr_jax._arguments import NATIVE_DTYPES
from numr_jax._ffi_call import call_target, partition_count

Results = Sequence[jax.Array | None]  # None in place of each result that is not wanted


class Core(NamedTuple):
    """The type of an operand or result, without its batch axes."""

    shape: tuple[int, ...]
    dtype: DTypeLike
    weak_type: bool = False


class Kernel:
    """A primitive that runs the FFI target ``numr_<name>`` on the CPU, and stock JAX elsewhere.

    Args:
      name: The target's name without its prefix.
      ranks: The number of core axes of each operand.
      results: ``results(*cores, **params)`` gives the `Core` of each result.
      reference: ``reference(*operands, wanted, trailing, **params)`` computes the same results
        with stock JAX, for other platforms and dtypes.
      jvp: ``jvp(operands, tangents, wanted, trailing, **params)`` gives the results and their
        tangents, with None for a zero tangent on either side. Without it, all tangents are zero.
      any_axis: Whether the kernel takes `trailing`.

    Parameters that are ints or bools reach the handler as int64 attributes.
    """

    def __init__(
        self,
        name: str,
        *,
        ranks: Sequence[int],
        results: Callable[..., Sequence[Core]],
        reference: Callable[..., Results],
        jvp: Callable[..., tuple[Results, Results]] | None = None,
        any_axis: bool = False,
    ) -> None:
        self._ranks, self._results, self._reference, self._jvp = ranks, results, reference, jvp
        self._any_axis = any_axis
        self.primitive = primitive = Primitive(f"numr_{name}")
        primitive.multiple_results = True
        primitive.def_impl(partial(xla.apply_primitive, primitive))
        primitive.def_abstract_eval(self._abstract_eval)
        batching.primitive_batchers[primitive] = self._batch
        ad.primitive_jvps[primitive] = self._differentiate
        partial_eval.dce_rules[primitive] = _drop_unused_results
        mlir.register_lowering(primitive, mlir.lower_fun(self._stock))
        mlir.register_lowering(primitive, self._lower_on_cpu, platform="cpu")

    def __call__(
        self, *operands: jax.Array, wanted: Sequence[bool], trailing: int = 0, **params: Any
    ) -> list[Any]:
        """Returns the results, with None for each that is not `wanted`."""
        params.update(wanted=tuple(wanted), trailing=trailing)
        operands = self._gather_core_axes(_vary_alike(operands), params)
        results = iter(self.primitive.bind(*operands, **params))
        return [next(results) if want else None for want in wanted]

    def _gather_core_axes(self, operands: Sequence[jax.Array], params: dict) -> tuple:
        """On an explicit mesh, refuses a sharded core axis if stock JAX does, or else gathers it."""
        gathered = []
        for operand, rank in zip(operands, self._ranks, strict=True):
            sharding = jax.typeof(operand).sharding
            batch, core = _split(sharding.spec, rank, params["trailing"])
            if any(core):
                jax.eval_shape(partial(self._stock, **params), *operands)
                spec = jax.P(*_join(batch, (None,) * rank, params["trailing"]))
                operand = jax.sharding.reshard(operand, sharding.update(spec=spec))
            gathered.append(operand)
        return tuple(gathered)

    def _abstract_eval(
        self, *avals: ShapedArray, wanted: Sequence[bool], trailing: int, **params: Any
    ) -> list[ShapedArray]:
        cores, batches, specs = [], [], []
        for aval, rank in zip(avals, self._ranks, strict=True):
            batch, core = _split(aval.shape, rank, trailing)
            cores.append(Core(core, aval.dtype, aval.weak_type))
            batches.append(batch)
            specs.append(_split(aval.sharding.spec, rank, trailing)[0])
        batch = lax.broadcast_shapes(*batches)
        spec = tuple(next(filter(None, names), None) for names in zip(*specs, strict=True))
        # Updating an operand's type keeps its mesh and the axes that it varies over in shard_map.
        model = next((aval for aval in avals if not aval.sharding.mesh.empty), avals[0])
        return [
            model.update(
                shape=_join(batch, core.shape, trailing),
                dtype=np.dtype(core.dtype),
                weak_type=core.weak_type,
                sharding=model.sharding.update(
                    spec=jax.P(*_join(spec, (None,) * len(core.shape), trailing))
                ),
            )
            for core in _select(self._results(*cores, **params), wanted)
        ]

    def _batch(
        self, operands: Sequence[jax.Array], axes: Sequence[Any], *, trailing: int, **params: Any
    ) -> tuple[Sequence[jax.Array], list[int]]:
        if self._any_axis:
            (axis,) = axes  # it stays where it is, before or after the core axis
            trailing += axis >= operands[0].ndim - trailing - 1
        else:
            axis = 0
            operands = [
                operand[None] if at is None else jnp.moveaxis(operand, at, 0)
                for operand, at in zip(operands, axes, strict=True)
            ]
        results = self.primitive.bind(*operands, trailing=trailing, **params)
        return results, [axis] * len(results)

    def _differentiate(
        self, operands: Sequence[jax.Array], tangents: Sequence[Any], **params: Any
    ) -> tuple[list[jax.Array], list[Any]]:
        wanted = params["wanted"]
        if self._jvp is None:
            results, result_tangents = self(*operands, **params), [None] * len(wanted)
        else:
            nonzero = [None if isinstance(tangent, ad.Zero) else tangent for tangent in tangents]
            results, result_tangents = self._jvp(operands, nonzero, **params)
        kept = _select(results, wanted)
        return kept, [
            ad.Zero(jax.typeof(result).to_tangent_aval()) if tangent is None else tangent
            for result, tangent in zip(kept, _select(result_tangents, wanted), strict=True)
        ]

    def _stock(self, *operands: jax.Array, **params: Any) -> list[jax.Array]:
        return _select(self._reference(*operands, **params), params["wanted"])

    def _lower_on_cpu(self, ctx: mlir.LoweringRuleContext, *values: Any, **params: Any) -> Any:
        native = all(aval.dtype in NATIVE_DTYPES for aval in ctx.avals_in)  # type: ignore[attr-defined]
        if not native or any(map(is_symbolic_dim, params.values())):
            return mlir.lower_fun(self._stock)(ctx, *values, **params)
        attributes = {name: value for name, value in params.items() if isinstance(value, int)}
        trailing = attributes.pop("trailing")
        attributes["wanted"] = sum(want << i for i, want in enumerate(params["wanted"]))
        call = partial(
            call_target,
            self.primitive.name,
            results=ctx.avals_out,
            batch_rank=ctx.avals_in[0].ndim - self._ranks[0],  # type: ignore[attr-defined]
            trailing=trailing,
            partitions=partition_count(ctx),
            attributes=attributes,
        )
        return mlir.lower_fun(call)(ctx, *values)


def _split(values: Sequence[Any], rank: int, trailing: int) -> tuple[tuple, tuple]:
    """Separates one value per axis into those of the batch axes and those of the core axes."""
    values = tuple(values)
    start = len(values) - trailing - rank
    return values[:start] + values[start + rank :], values[start : start + rank]


def _join(batch: tuple, core: tuple, trailing: int) -> tuple:
    leading = len(batch) - trailing
    return (*batch[:leading], *core, *batch[leading:])


def _select(items: Sequence[Any], wanted: Sequence[bool]) -> list[Any]:
    return [item for item, want in zip(items, wanted, strict=True) if want]


def _vary_alike(operands: Sequence[jax.Array]) -> list[jax.Array]:
    """Inside shard_map, marks every operand as varying over each mesh axis that any of them does."""
    varying = [jax.typeof(operand).mat.varying for operand in operands]
    union = frozenset().union(*varying)
    return [
        operand if axes == union else lax.pcast(operand, tuple(union - axes), to="varying")
        for operand, axes in zip(operands, varying, strict=True)
    ]


def _drop_unused_results(used: Sequence[bool], *rest: Any) -> tuple[list[bool], JaxprEqn | None]:
    equation = rest[-1]  # what comes between depends on the version of JAX
    if not any(used):
        return [False] * len(equation.invars), None
    remaining = iter(used)
    wanted = tuple(want and next(remaining) for want in equation.params["wanted"])
    return [True] * len(equation.invars), equation.replace(
        outvars=_select(equation.outvars, used), params={**equation.params, "wanted": wanted}
    )
