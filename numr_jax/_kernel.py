"""The factory that makes a JAX primitive of each FFI target.

Every operand and result of a kernel has the shape ``(*batch, *core)``. The kernel works along the
core axes, whose number is fixed for each operand. Batch axes broadcast, and an operand that the
batch shares is not copied. Batching, sharding and dead-code rules all follow from that.

A kernel that maps one row to rows may instead take the parameter ``trailing``: that many batch axes
then come after the core axis. That is how a leading axis is reached without a transpose.

A kernel that sums over axes of its operands takes the parameter ``contracted``: that many axes lie
between the batch and core axes of every operand. They may be sharded, like batch axes.

A solver's parameter ``vector`` says that the last axis of its second operand and of its result was
added for the call. The custom call leaves it out again.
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
from numr_jax._cuda import Declined
from numr_jax._ffi_call import call_target, partition_count

type Results = Sequence[jax.Array | None]  # None for each that is not wanted, or is zero

KERNELS: dict[Primitive, "Kernel"] = {}
MOST_RESULTS = 60  # of one kernel, which has a bit of a 64-bit mask for each
_PLATFORMS = ("cpu", "cuda")


class Core(NamedTuple):
    """The type of an operand or result, without its batch axes."""

    shape: tuple[int, ...]
    dtype: DTypeLike
    weak_type: bool = False


class Kernel:
    """A primitive that runs the FFI target ``numr_<name>`` on a CPU or NVIDIA GPU.

    Args:
      name: The target's name without its prefix.
      ranks: The number of core axes of each operand. A call may leave out the last operands.
      results: ``results(*cores, **params)`` gives the `Core` of each result.
      reference: ``reference(*operands, **params)`` computes the results with stock JAX, for other
        platforms and dtypes, and for calls that the CUDA kernels decline. It sees one item of the
        batch, unless there is a ``trailing``.
      jvp: ``jvp(operands, tangents, **params)`` gives the results and their tangents. Without it,
        all tangents are zero.
      transpose: For a kernel that `jvp` applies to tangents. ``transpose(cotangent, *operands,
        **params)`` gives each operand's cotangent, which is then summed over any axes that share
        it. A linear operand arrives as its type, a `ShapedArray`.

    The parameter ``wanted`` says which results to compute. Parameters that are ints or bools, or
    whose ``as_attribute()`` gives a tuple of ints, reach the handler as int64 attributes.
    """

    def __init__(
        self,
        name: str,
        *,
        ranks: Sequence[int],
        results: Callable[..., Sequence[Core]],
        reference: Callable[..., Results],
        jvp: Callable[..., tuple[Results, Results]] | None = None,
        transpose: Callable[..., Results] | None = None,
    ) -> None:
        self._ranks, self._results, self._reference, self._jvp = ranks, results, reference, jvp
        self.primitive = primitive = Primitive(f"numr_{name}")
        KERNELS[primitive] = self
        primitive.multiple_results = True
        primitive.def_impl(partial(xla.apply_primitive, primitive))
        primitive.def_abstract_eval(self._abstract_eval)
        batching.primitive_batchers[primitive] = self._batch
        ad.primitive_jvps[primitive] = self._differentiate
        if transpose:
            ad.primitive_transposes[primitive] = partial(self._transpose, transpose)
        partial_eval.dce_rules[primitive] = _drop_unused_results
        self._register_lowerings()

    def _register_lowerings(self) -> None:
        mlir.register_lowering(self.primitive, mlir.lower_fun(self._stock))
        for platform in _PLATFORMS:
            rule = partial(self._lower, platform)
            mlir.register_lowering(self.primitive, rule, platform=platform)

    def __call__(
        self, *operands: jax.Array, wanted: Sequence[bool] = (True,), **params: Any
    ) -> list[Any]:
        """Returns the results, with None for each that is not `wanted`."""
        params["wanted"] = tuple(map(bool, wanted))
        batch_ranks = [x.ndim - rank for x, rank in zip(operands, self._ranks, strict=False)]
        aligned = [
            lax.expand_dims(operand, range(max(batch_ranks) - rank))
            for operand, rank in zip(operands, batch_ranks, strict=True)
        ]
        results = iter(
            self.primitive.bind(*self._gather_core_axes(_vary_alike(aligned), params), **params)
        )
        return [next(results) if want else None for want in wanted]

    def obstacle(self, equation: JaxprEqn, platform: str) -> str | None:
        """Why a call would be lowered to stock JAX on a device of that platform, if it would."""
        operands, results = types_of(equation.invars), types_of(equation.outvars)
        try:
            call = self._call(
                platform.replace("gpu", "cuda"), operands, results, 1, equation.params
            )
            jax.eval_shape(call, *(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in operands))
        except Declined as reason:
            return str(reason)
        return None

    def _gather_core_axes(self, operands: Sequence[jax.Array], params: dict) -> list[jax.Array]:
        """On an explicit mesh, refuses a sharded core axis if stock JAX does, or gathers it."""
        gathered = []
        for operand, rank in zip(operands, self._ranks, strict=False):
            sharding = jax.typeof(operand).sharding
            batch, core = _split(sharding.spec, rank, params)
            if any(core):
                jax.eval_shape(partial(self._stock, **params), *operands)
                spec = jax.P(*_join(batch, (None,) * rank, params))
                operand = jax.sharding.reshard(operand, sharding.update(spec=spec))
            gathered.append(operand)
        return gathered

    def _abstract_eval(self, *avals: ShapedArray, **params: Any) -> list[ShapedArray]:
        cores, batches, specs = [], [], []
        for aval, rank in zip(avals, self._ranks, strict=False):
            batch, core = _split(aval.shape, rank, params)
            cores.append(Core(core, aval.dtype, aval.weak_type))
            kept = len(batch) - params.get("contracted", 0)
            batches.append(batch[:kept])
            specs.append(_split(aval.sharding.spec, rank, params)[0][:kept])
        batch = lax.broadcast_shapes(*batches)
        spec = tuple(next(filter(None, names), None) for names in zip(*specs, strict=True))
        named = [names for names in spec if names]
        if len(set(named)) < len(named) or any(
            len({*names} - {None}) > 1 for names in zip(*specs, strict=True)
        ):
            raise ValueError(
                f"the arguments are sharded in conflicting ways: {', '.join(map(str, avals))}"
            )
        # Updating an operand's type keeps its mesh and the axes that it varies over in shard_map.
        model = next((aval for aval in avals if not aval.sharding.mesh.empty), avals[0])
        return [
            model.update(
                shape=_join(batch, core.shape, params),
                dtype=np.dtype(core.dtype),
                weak_type=core.weak_type,
                sharding=model.sharding.update(
                    spec=jax.P(*_join(spec, (None,) * len(core.shape), params))
                ),
            )
            for core in _select(self._results(*cores, **params), params["wanted"])
        ]

    def _batch(
        self, operands: Sequence[jax.Array], axes: Sequence[Any], **params: Any
    ) -> tuple[Sequence[jax.Array], list[int]]:
        if "trailing" in params:
            (axis,) = axes  # it stays where it is, before or after the core axis
            params["trailing"] += axis >= operands[0].ndim - params["trailing"] - 1
        else:
            axis = 0
            operands = [
                operand[None] if at is None else jnp.moveaxis(operand, at, 0)
                for operand, at in zip(operands, axes, strict=True)
            ]
        results = self.primitive.bind(*operands, **params)
        return results, [axis] * len(results)

    def _differentiate(
        self, operands: Sequence[jax.Array], tangents: Sequence[Any], **params: Any
    ) -> tuple[list[jax.Array], list[Any]]:
        wanted = params["wanted"]
        given = [None if isinstance(tangent, ad.Zero) else tangent for tangent in tangents]
        results, changes = (
            self._jvp(operands, given, **params)
            if self._jvp and any(tangent is not None for tangent in given)
            else (self(*operands, **params), [None] * len(wanted))
        )
        kept = _select(results, wanted)

        return kept, [
            ad.Zero(jax.typeof(result).to_tangent_aval())
            if change is None
            else spread_to(change, result)
            for result, change in zip(kept, _select(changes, wanted), strict=True)
        ]

    def _transpose(
        self, rule: Callable[..., Any], cotangents: Sequence[Any], *operands: Any, **params: Any
    ) -> Results:
        (cotangent,) = map(ad.instantiate_zeros, cotangents)
        given = [x.aval if ad.is_undefined_primal(x) else x for x in operands]
        return [
            _sum_to(result, x) if isinstance(x, ShapedArray) else None
            for result, x in zip(rule(cotangent, *given, **params), given, strict=False)
        ]

    def _batch_rank(self, first_operand: Any, params: dict) -> int:
        return first_operand.ndim - self._ranks[0] - params.get("contracted", 0)

    def _stock(self, *operands: jax.Array, **params: Any) -> list[jax.Array]:
        def compute(*items: jax.Array) -> list[jax.Array]:
            return _select(self._reference(*items, **params), params["wanted"])

        batch_rank = 0 if "trailing" in params else self._batch_rank(operands[0], params)
        return map_items(compute, batch_rank, *operands)

    def _lower(self, platform: str, ctx: Any, *values: Any, **params: Any) -> Any:
        try:
            call = self._call(platform, ctx.avals_in, ctx.avals_out, partition_count(ctx), params)
            return mlir.lower_fun(call)(ctx, *values)
        except Declined:
            return mlir.lower_fun(self._stock)(ctx, *values, **params)

    def _call(
        self,
        platform: str,
        operands: Sequence[Any],
        results: Sequence[Any],
        partitions: int,
        params: dict,
    ) -> Callable[..., Sequence[jax.Array]]:
        """The function that emits the custom call. Either may raise `Declined`."""
        if platform not in _PLATFORMS:
            raise Declined(f"there are no kernels for the {platform.upper()}")
        if others := {aval.dtype for aval in operands} - NATIVE_DTYPES:
            raise Declined(f"there is no kernel for {others.pop()}")
        if any(map(is_symbolic_dim, jax.tree.leaves(params))):
            raise Declined("one of its parameters is symbolic")
        attributes = {name: _as_attribute(value) for name, value in params.items()}
        attributes = {name: value for name, value in attributes.items() if value is not None}
        attributes["wanted"] = sum(want << i for i, want in enumerate(params["wanted"]))
        return partial(
            call_target,
            self.primitive.name,
            results=results,
            batch_rank=self._batch_rank(operands[0], params),
            partitions=partitions,
            attributes=attributes,
            on_cuda=platform == "cuda",
        )


def types_of(variables: Sequence[Any]) -> list[Any]:
    return [variable.aval for variable in variables]


def _split(values: Sequence[Any], rank: int, params: dict) -> tuple[tuple, tuple]:
    """Separates one value per axis into those of the batch axes and those of the core axes."""
    values = tuple(values)
    start = len(values) - params.get("trailing", 0) - rank
    return values[:start] + values[start + rank :], values[start : start + rank]


def _join(batch: tuple, core: tuple, params: dict) -> tuple:
    leading = len(batch) - params.get("trailing", 0)
    return (*batch[:leading], *core, *batch[leading:])


def _select(items: Sequence[Any], wanted: Sequence[bool]) -> list[Any]:
    return [item for item, want in zip(items, wanted, strict=True) if want]


def _as_attribute(value: Any) -> int | tuple[int, ...] | None:
    if hasattr(value, "as_attribute"):
        return value.as_attribute()
    return value if isinstance(value, int) else None


def map_items(function: Callable[..., Any], batch_rank: int, *arrays: Any) -> Any:
    """Maps over the leading axes without copying what they share."""
    if batch_rank == 0:
        return function(*arrays)
    (size,) = lax.broadcast_shapes(*(x.shape[:1] for x in arrays))
    axes = [0 if x.shape[0] == size else None for x in arrays]
    items = [x if axis == 0 else x[0] for x, axis in zip(arrays, axes, strict=True)]
    # vmap wants the mapped axes to be sharded alike on an explicit mesh.
    shardings = [jax.typeof(x).sharding for x, axis in zip(items, axes, strict=True) if axis == 0]
    if sharded := next((sharding for sharding in shardings if sharding.spec[0]), None):
        for i in (i for i, axis in enumerate(axes) if axis == 0):
            spec = jax.P(sharded.spec[0], *jax.typeof(items[i]).sharding.spec[1:])
            items[i] = jax.sharding.reshard(items[i], sharded.update(spec=spec))
    return jax.vmap(partial(map_items, function, batch_rank - 1), axes)(*items)


def bilinear_terms(
    kernel: Kernel, operands: Sequence[Any], tangents: Results, **params: Any
) -> list[jax.Array]:
    """The product rule's terms, for a kernel that is linear in each of its first two operands."""
    pairs = [(tangents[0], operands[1]), (operands[0], tangents[1])]
    return [kernel(a, b, **params)[0] for a, b in pairs if a is not None and b is not None]


def spread_to(tangent: jax.Array, result: jax.Array) -> jax.Array:
    """A tangent may lack batch axes that only operands without a tangent have."""
    if tangent.shape == result.shape:
        return tangent
    sharding = jax.typeof(result).sharding
    return jnp.broadcast_to(
        tangent, result.shape, out_sharding=sharding if any(sharding.spec) else None
    )


def _sum_to(cotangent: jax.Array, aval: ShapedArray) -> jax.Array:
    """The transpose of sharing an operand of type `aval` across the batch."""
    shared = [axis for axis, size in enumerate(aval.shape) if size != cotangent.shape[axis]]
    total = cotangent.sum(shared, keepdims=True) if shared else cotangent
    if jax.typeof(total).sharding.spec != aval.sharding.spec:
        total = jax.sharding.reshard(
            total, jax.typeof(total).sharding.update(spec=aval.sharding.spec)
        )
    return total


def _vary_alike(operands: Sequence[jax.Array]) -> list[jax.Array]:
    """Inside shard_map, makes every operand vary over each mesh axis that any of them does."""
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
