"""Recognises calls of JAX's functions that one kernel does as a whole.

Such a call is a `jit` equation with the function's name. A name proves nothing: a program may use
it too, and differentiation keeps it. So the function is traced again, as it is and under `vmap`,
and only a jaxpr that reads the same is taken for it.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, mapped_aval
from jax.scipy import linalg

from numr_jax import _solvers as solvers
from numr_jax._accelerate.linalg import LEAST_FACTORED
from numr_jax._accelerate.ordering import worth_of_search
from numr_jax._accelerate.replacement import Replacement, volume
from numr_jax._arguments import NATIVE_DTYPES
from numr_jax._kernel import types_of
from numr_jax._searchsorted import searchsorted

_MOST_VMAPS = 2  # each one multiplies the traces that a miss costs
_LEAST_SOLVED = 9  # elements: stock JAX needs three calls for what is one of ours
_LARGEST_FORMULA = 3  # up to which JAX writes a determinant out, and XLA fuses it

type InAxes = tuple[int | None, ...]


class _Whole(NamedTuple):
    stock: Callable[..., Any]
    ours: Callable[..., Any]
    ranks: tuple[int, ...]  # the least that each operand can have
    results: int = 1


def _with_options(whole: _Whole, **choices: Sequence[Any]) -> list[_Whole]:
    options = (dict(zip(choices, values, strict=True)) for values in product(*choices.values()))
    return [
        whole._replace(stock=partial(whole.stock, **each), ours=partial(whole.ours, **each))
        for each in options
    ]


def _flat(lu_solve: Callable[..., Any]) -> Callable[..., Any]:
    return lambda lu, pivots, b, **options: lu_solve((lu, pivots), b, **options)


def _with_sorter(search: Callable[..., Any]) -> Callable[..., Any]:
    return lambda a, v, sorter, **options: search(a, v, sorter=sorter, **options)


def _searchsorted_under_grad(*arrays: jax.Array, **options: Any) -> jax.Array:
    """Before JAX 0.12, differentiation rearranges it, although it has no derivative."""
    return jax.vjp(partial(jnp.searchsorted, **options), *arrays)[0]


_WHOLES: dict[str, list[_Whole]] = {
    "solve": [_Whole(jnp.linalg.solve, solvers.solve, (2, 1))],
    "inv": [_Whole(jnp.linalg.inv, solvers.inv, (2,))],
    "det": [_Whole(jnp.linalg.det, solvers.det, (2,))],
    "slogdet": [_Whole(jnp.linalg.slogdet, solvers.slogdet, (2,), results=2)],
    "cholesky": _with_options(
        _Whole(jnp.linalg.cholesky, solvers.cholesky, (2,)), upper=(False, True)
    ),
    "lu_solve": _with_options(
        _Whole(_flat(linalg.lu_solve), _flat(solvers.lu_solve), (2, 1, 1)), trans=(0, 1)
    ),
    "searchsorted": [
        whole
        for form in (
            _Whole(jnp.searchsorted, searchsorted, (1, 0)),
            _Whole(_searchsorted_under_grad, searchsorted, (1, 0)),
            _Whole(_with_sorter(jnp.searchsorted), _with_sorter(searchsorted), (1, 0, 1)),
        )
        for whole in _with_options(
            form,
            method=("scan", "scan_unrolled"),
            side=("left", "right"),
        )
    ],
}


def recognise(eqn: JaxprEqn, trace: Callable[..., Any]) -> Replacement | None:
    """`trace(function, avals)` gives a jaxpr, in the equation's context."""
    name, avals = eqn.params["name"], types_of(eqn.invars)
    wholes = [
        whole
        for whole in _WHOLES.get(name, [])
        if (len(whole.ranks), whole.results) == (len(avals), len(eqn.outvars))
    ]
    if not wholes or not all(getattr(aval, "dtype", None) in NATIVE_DTYPES for aval in avals):
        return None
    if name == "det" and volume(avals[0].shape[-1:]) <= _LARGEST_FORMULA:
        return None
    text = _text(eqn)
    for depth, whole in product(range(_MOST_VMAPS + 1), wholes):
        for levels in _ways_to_map(avals, whole.ranks, depth):
            try:
                eqns = trace(_mapped(whole.stock, levels), avals).eqns
            except (TypeError, ValueError):  # the function refuses these shapes
                continue
            if len(eqns) == 1 and _text(eqns[0]) == text:
                worth = (
                    worth_of_search(avals[0].shape[-1], types_of(eqn.outvars)[0].shape)
                    if name == "searchsorted"
                    else volume(avals[0].shape)
                    / (_LEAST_SOLVED if "solve" in name else LEAST_FACTORED)
                )
                ours = _mapped(whole.ours, levels)
                return Replacement(lambda *arrays, ours=ours: jax.tree.leaves(ours(*arrays)), worth)
    return None


def _text(eqn: JaxprEqn) -> str:
    """Without the record that a scan keeps of the transformations that it went through."""
    return re.sub(r"ft_(in|out)=.*", "", str(eqn.params.get("jaxpr")))


def _ways_to_map(avals: Sequence[Any], ranks: Sequence[int], depth: int) -> Iterator[list[InAxes]]:
    """The `in_axes` of `depth` nested vmaps over leading axes that could give such operands."""
    if any(aval.ndim < rank for aval, rank in zip(avals, ranks, strict=True)):
        return
    if depth == 0:
        yield []
        return
    for axes in product((0, None), repeat=len(avals)):
        sizes = {aval.shape[:1] for aval, axis in zip(avals, axes, strict=True) if axis == 0}
        if len(sizes) == 1 and sizes != {()}:
            inner = [
                mapped_aval(aval.shape[0], 0, aval) if axis == 0 else aval
                for aval, axis in zip(avals, axes, strict=True)
            ]
            yield from ([axes, *rest] for rest in _ways_to_map(inner, ranks, depth - 1))


def _mapped(function: Callable[..., Any], levels: Sequence[InAxes]) -> Callable[..., Any]:
    for axes in reversed(levels):
        function = jax.vmap(function, axes)
    return function
