"""Carries what is not an array past JAX's tracing."""

import gc
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, Self

import jax
import numpy as np
from jax.core import Tracer

_TRACED = (jax.Array, Tracer, jax.Ref, jax.ShapeDtypeStruct, np.inexact)
_HOLE = object()


@jax.tree_util.register_static
@dataclass(frozen=True)
class Static:
    """A pytree with holes in place of its arrays."""

    structure: Any
    key: Hashable
    leaves: tuple[Any, ...] = field(compare=False)


@dataclass(frozen=True)
class Identity:
    """Equal only for the same object, which it keeps alive."""

    address: int
    value: Any = field(compare=False)

    @classmethod
    def of(cls, value: Any) -> Self:
        return cls(id(value), value)


def split(tree: Any) -> tuple[Static, list[Any]]:
    leaves, structure = jax.tree.flatten(tree)
    arrays = [leaf for leaf in leaves if _is_array(leaf)]
    if len(arrays) == len(leaves):  # the usual case, on every eager call
        return Static(structure, None, ()), arrays
    rest = tuple(_HOLE if _is_array(leaf) else leaf for leaf in leaves)
    key: Hashable = tuple(map(_key_of, rest))
    try:
        hash(key)
    except TypeError:
        key = object()  # what cannot be hashed may change, so it never matches an earlier call
    return Static(structure, key, rest), arrays


def join(static: Static, arrays: Sequence[Any]) -> Any:
    remaining = iter(arrays)
    leaves = [next(remaining) if leaf is _HOLE else leaf for leaf in static.leaves]
    return static.structure.unflatten(leaves or arrays)


def trace(fun: Callable[..., Any], /, *args: Any, **kwargs: Any) -> tuple[Any, list[Any], Static]:
    """Returns the jaxpr of a call, the arrays that it takes, and the rest of the call's result."""
    static, arrays = split((args, kwargs))

    def flat(*arrays: Any) -> Any:
        args, kwargs = join(static, arrays)
        return split(fun(*args, **kwargs))

    flat.__name__ = getattr(fun, "__name__", "accelerated")  # for JAX's error messages
    jaxpr, (result, _) = jax.make_jaxpr(flat, return_shape=True)(*arrays)
    return jaxpr, arrays, result


def check_holds_no_tracer(result: Static) -> None:
    """An array inside an object that is no pytree would come out of the trace without a value."""
    for leaf in result.leaves:
        pending, seen = [leaf], set[int]()
        while pending:
            if isinstance(value := pending.pop(), Tracer):
                raise TypeError(
                    f"the result holds arrays in a {type(leaf).__name__}, which is not a pytree; "
                    "register it with jax.tree_util"
                )
            # Code refers to the whole program.
            if id(value) not in seen and not (callable(value) or isinstance(value, ModuleType)):
                seen.add(id(value))
                pending += gc.get_referents(value)


def _key_of(leaf: Any) -> tuple:
    """Tells 1 from 1.0 and True, 0.0 from -0.0, and an object from itself with other attributes."""
    attributes = (
        getattr(leaf, "__dict__", {}).values() if type(leaf).__eq__ is object.__eq__ else ()
    )
    value = leaf.hex() if isinstance(leaf, float) else leaf
    return type(leaf), value, *map(Identity.of, attributes)


def _is_array(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray):
        return leaf.dtype == bool or jax.dtypes.issubdtype(leaf.dtype, np.number)
    return isinstance(leaf, _TRACED)
