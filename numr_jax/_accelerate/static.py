"""Carries what is not an array past JAX's tracing."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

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
class _Identity:
    """Equal only for the same object, which it keeps alive."""

    address: int
    value: Any = field(compare=False)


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


def _key_of(leaf: Any) -> tuple:
    """Tells 1 from 1.0 and True, 0.0 from -0.0, and an object from itself with other attributes."""
    attributes = (
        getattr(leaf, "__dict__", {}).values() if type(leaf).__eq__ is object.__eq__ else ()
    )
    value = leaf.hex() if isinstance(leaf, float) else leaf
    return type(leaf), value, *(_Identity(id(each), each) for each in attributes)


def _is_array(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray):
        return leaf.dtype == bool or jax.dtypes.issubdtype(leaf.dtype, np.number)
    return isinstance(leaf, _TRACED)
