"""A primitive for an operation that is too small for a kernel, unless a later `vmap` enlarges it.

It runs as stock JAX. Its derivatives are stock JAX's, accelerated in their turn, so that the order
of the transformations does not matter.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from numr_jax._accelerate.replacement import Replacement, volume

type Flat = Callable[..., Sequence[Any]]


def defer(*operands: Any, stock: Flat, replacement: Replacement, rewritten: Any) -> Sequence[Any]:
    """`rewritten(function, *arguments)` calls a function with its operations replaced."""
    if replacement.worth >= 1:
        return replacement.native(*operands)
    results = tuple(jax.make_jaxpr(stock)(*operands).out_avals)
    return _deferred.bind(
        *operands, stock=stock, replacement=replacement, rewritten=rewritten, results=results
    )


def _run(*operands: Any, stock: Flat, **_: Any) -> Sequence[Any]:
    return stock(*operands)


def _batch(
    operands: Sequence[Any],
    axes: Sequence[Any],
    *,
    stock: Flat,
    replacement: Replacement,
    rewritten: Any,
    results: Sequence[Any],
) -> tuple[Sequence[Any], list[int]]:
    size = next(x.shape[axis] for x, axis in zip(operands, axes, strict=True) if axis is not None)
    larger = replacement.enlarged(volume([size]), shares_first=axes[0] is None)
    out_axes = [0] * len(results) if larger.worth >= 1 else _result_axes(stock, operands, axes)

    def mapped(function: Flat) -> Flat:
        return jax.vmap(lambda *items: list(function(*items)), tuple(axes), out_axes)

    larger = larger._replace(native=mapped(larger.native))
    return defer(*operands, stock=mapped(stock), replacement=larger, rewritten=rewritten), out_axes


def _result_axes(stock: Flat, operands: Sequence[Any], axes: Sequence[Any]) -> list[int]:
    """Where JAX's own rule leaves the mapped axis. Moving it can make XLA's copies slower."""
    found: list[int] = []

    def look(*items: Any) -> None:
        found.extend(getattr(result, "batch_dim", None) or 0 for result in stock(*items))

    jax.eval_shape(jax.vmap(look, tuple(axes)), *operands)
    return found


def _varying_only(function: Flat, operands: Sequence[Any], places: Sequence[int]) -> Flat:
    def restricted(*varying: Any) -> Sequence[Any]:
        given = dict(zip(places, varying, strict=True))
        return function(*(given.get(i, operand) for i, operand in enumerate(operands)))

    return restricted


def _differentiate(
    operands: Sequence[Any], tangents: Sequence[Any], **params: Any
) -> tuple[Sequence[Any], list[Any]]:
    stock, rewritten = params["stock"], params["rewritten"]
    zeros: list[Any] = [ad.Zero(aval.to_tangent_aval()) for aval in params["results"]]
    if all(zero.aval.dtype == jax.dtypes.float0 for zero in zeros):
        return _deferred.bind(*operands, **params), zeros
    places = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]
    chosen = ([values[i] for i in places] for values in (operands, tangents))
    results, changes = rewritten(partial(jax.jvp, _varying_only(stock, operands, places)), *chosen)
    return results, [
        zero if change.dtype == jax.dtypes.float0 else change
        for zero, change in zip(zeros, changes, strict=True)
    ]


def _transpose(
    cotangents: Sequence[Any], *operands: Any, stock: Flat, rewritten: Any, **_: Any
) -> list[Any]:
    places = [i for i, operand in enumerate(operands) if ad.is_undefined_primal(operand)]
    linear = _varying_only(stock, operands, places)
    transposed = jax.linear_transpose(linear, *(operands[i].aval for i in places))
    results = rewritten(transposed, list(map(ad.instantiate_zeros, cotangents)))
    return list(map(dict(zip(places, results, strict=True)).get, range(len(operands))))


_deferred = Primitive("deferred_to_stock")
_deferred.multiple_results = True
_deferred.def_impl(_run)
_deferred.def_abstract_eval(lambda *_, results, **__: results)
mlir.register_lowering(_deferred, mlir.lower_fun(_run))
batching.primitive_batchers[_deferred] = _batch
ad.primitive_jvps[_deferred] = _differentiate
ad.primitive_transposes[_deferred] = _transpose
