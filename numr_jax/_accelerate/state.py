"""State that passes from one call to the next, which tracing must neither lose nor freeze."""

import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from numr_jax._accelerate.static import Identity


def with_counters_as_arrays(result: Any, arguments: tuple) -> Any:
    """A training state may start with the number 0 as its step, and come back with 1.

    Left static, each step would compile anew. So where a result is a pytree like one of the
    arguments, the numbers that changed in it become arrays, as they would under `jit`.
    """
    before = {
        structure: leaves
        for leaves, structure in map(jax.tree.flatten, arguments)
        if any(isinstance(leaf, jax.Array) for leaf in leaves)
    }

    def convert(tree: Any) -> Any:
        structure: Any
        leaves, structure = jax.tree.flatten(tree)
        if structure not in before or len(leaves) == 1:
            return tree
        return structure.unflatten(
            jnp.asarray(new) if type(new) is type(old) in (int, float) and new != old else new
            for new, old in zip(leaves, before[structure], strict=True)
        )

    return jax.tree.map(convert, result, is_leaf=lambda tree: jax.tree.structure(tree) in before)


class NnxCall:
    """Flax's nnx objects change in place, which their traced copies would keep to themselves.

    This passes a call's objects as a graph and its state, so that the call is pure. As a rule only
    the variables that changed come back. If the graph changed too, or objects are returned, all of
    it does, and Flax matches it to the originals as it does for `nnx.jit`.
    """

    def __init__(self, arguments: Any) -> None:
        self.objects, self._rest = _take_objects(arguments)

    def run(self, compiled_pure: Callable[..., Any]) -> Any:
        nnx = _nnx()
        with nnx.update_context(NnxCall):
            with nnx.split_context(NnxCall) as context:
                arguments = self._rest, *context.split(self.objects)
            rest, graph, state = compiled_pure(arguments, {})
            if graph is None:
                nnx.update(self.objects, state)
                return _put_objects({}, rest)
            with nnx.merge_context(NnxCall, False) as context:
                return _put_objects(context.merge(graph, state)[1], rest)

    @staticmethod
    def pure(fun: Callable[..., Any], rest: Any, graph: Any, state: Any) -> Any:
        nnx = _nnx()
        before = {path: _identity(value) for path, value in nnx.to_flat_state(state)}
        with nnx.merge_context(NnxCall, True) as context:
            objects = context.merge(graph, state)
        graph = nnx.graphdef(objects)
        args, kwargs = _put_objects(objects, rest)
        returned, rest = _take_objects(fun(*args, **kwargs))
        if returned or nnx.graphdef(objects) != graph:
            with nnx.split_context(NnxCall) as context:
                return rest, *context.split((objects, returned))
        after = nnx.to_flat_state(nnx.state(objects))
        changes = {path: value for path, value in after if _identity(value) != before[path]}
        return rest, None, nnx.from_flat_state(changes)


def _identity(tree: Any) -> Any:
    leaves, structure = jax.tree.flatten(tree)
    return structure, list(map(Identity.of, leaves))


def _take_objects(tree: Any) -> tuple[dict[int, Any], Any]:
    """Returns a pytree's nnx objects by their places, and the rest of it."""
    leaves, structure = jax.tree.flatten(tree, _is_nnx_object)
    objects = {i: leaf for i, leaf in enumerate(leaves) if _is_nnx_object(leaf)}
    return objects, (structure, [None if i in objects else leaf for i, leaf in enumerate(leaves)])


def _put_objects(objects: dict[int, Any], rest: Any) -> Any:
    structure, leaves = rest
    return structure.unflatten(objects.get(i, leaf) for i, leaf in enumerate(leaves))


def may_hold_nnx_objects() -> bool:
    return "flax.nnx" in sys.modules


def _nnx() -> Any:
    return sys.modules["flax.nnx"]


def _is_nnx_object(value: Any) -> bool:
    return isinstance(value, _nnx().Pytree | _nnx().Variable)
