"""State that passes from one call to the next, which tracing must neither lose nor freeze."""

import operator
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp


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

    This is a call's arguments with those objects as a graph and its state, so as to be pure.
    """

    def __init__(self, arguments: Any) -> None:
        leaves, structure = jax.tree.flatten(arguments, _is_nnx_object)
        self.objects = {i: leaf for i, leaf in enumerate(leaves) if _is_nnx_object(leaf)}
        others = {i: leaf for i, leaf in enumerate(leaves) if i not in self.objects}
        self.pure_arguments = self.objects and (structure, others, *_nnx().split(self.objects))

    @staticmethod
    def pure(fun: Callable[..., Any], structure: Any, others: dict, graph: Any, state: Any) -> Any:
        """Returns the result of `fun`, and the part of the state that it changed."""
        nnx = _nnx()
        before = {path: jax.tree.leaves(value) for path, value in nnx.to_flat_state(state)}
        objects = nnx.merge(graph, state, copy=True)
        args, kwargs = structure.unflatten(leaf for _, leaf in sorted((others | objects).items()))
        result = fun(*args, **kwargs)
        return result, nnx.from_flat_state(
            {
                path: value
                for path, value in nnx.to_flat_state(nnx.state(objects))
                if path not in before
                or any(map(operator.is_not, jax.tree.leaves(value), before[path]))
            }
        )

    def finish(self, result: Any, changes: Any) -> Any:
        _nnx().update(self.objects, changes)
        return result


def may_hold_nnx_objects() -> bool:
    return "flax.nnx" in sys.modules


def _nnx() -> Any:
    return sys.modules["flax.nnx"]


def _is_nnx_object(value: Any) -> bool:
    return isinstance(value, _nnx().Pytree | _nnx().Variable)
