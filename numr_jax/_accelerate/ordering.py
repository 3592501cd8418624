"""Rules for JAX's primitives that sort, select and search."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from numr_jax._accelerate.replacement import Replacement, require_native, volume
from numr_jax._cuda import Declined
from numr_jax._kernel import map_items
from numr_jax._nonzero import nonzero
from numr_jax._searchsorted import searchsorted
from numr_jax._sorting import sort_with_indices, take_in_bounds, top_k

# Where a kernel draws level with XLA's code inside a loop.
_LEAST_SORTED = 24  # elements
_LEAST_SELECTED = 512  # elements
_LEAST_BISECTIONS = 384
_LEAST_SCANNED = 192  # elements


def replace_sort(*avals: Any, dimension: int, num_keys: int, **_: Any) -> Replacement:
    """Keys are sorted last to first, which a stable sort allows. The other operands follow them."""
    require_native(*avals[:num_keys])
    if volume(avals[0].shape[dimension : dimension + 1]) < 2:
        raise Declined("there is nothing to sort")

    def native(*operands: jax.Array) -> list[jax.Array]:
        take = partial(take_in_bounds, axis=dimension)
        keys, order = sort_with_indices(operands[num_keys - 1], dimension)
        for key in reversed(operands[: num_keys - 1]):
            keys, step = sort_with_indices(take(key, order), dimension)
            order = take(order, step)
        return [keys, *(take(operand, order) for operand in operands[1:])]

    return Replacement(native, volume(avals[0].shape) / (_LEAST_SORTED * num_keys))


def replace_top_k(a: Any, *, k: int, axis: int, **_: Any) -> Replacement:
    require_native(a)
    return Replacement(partial(top_k, k=k, axis=axis), volume(a.shape) / _LEAST_SELECTED)


def replace_searchsorted(
    a: Any, v: Any, *, side: str, dimension: int, batch_dims: int, method: str
) -> Replacement:
    """Tables and queries share `batch_dims` axes. Each further table gets every query."""
    require_native(a)
    if method == "compare_all":
        raise Declined("XLA fuses the method that was asked for")
    further = a.ndim - 1 - batch_dims

    def native(a: jax.Array, v: jax.Array) -> list[jax.Array]:
        tables = jnp.moveaxis(a, dimension, -1)
        queries = lax.expand_dims(v, range(batch_dims, batch_dims + further))
        search = partial(searchsorted, side=side, method=method)
        return [map_items(search, a.ndim - 1, tables, queries)]

    shape = a.shape[:dimension] + a.shape[dimension + 1 :] + v.shape[batch_dims:]
    return Replacement(native, worth_of_search(a.shape[dimension], shape))


def worth_of_search(length: int, shape: tuple[int, ...]) -> float:
    return volume(shape) * volume([length]).bit_length() / _LEAST_BISECTIONS


def replace_nonzero(a: Any, *fills: Any, size: int, axes: tuple[int, ...], **_: Any) -> Replacement:
    require_native(a)
    batch_rank = a.ndim - len(axes)

    def one(a: jax.Array, *fills: jax.Array) -> tuple[jax.Array, ...]:
        return nonzero(a, size=size, fill_value=fills or None)

    def native(a: jax.Array, *fills: jax.Array) -> Any:
        items = jnp.moveaxis(a, sorted(axes), range(batch_rank, a.ndim))
        aligned = [lax.expand_dims(fill, range(batch_rank - fill.ndim)) for fill in fills]
        return map_items(one, batch_rank, items, *aligned)

    return Replacement(native, volume(a.shape) / _LEAST_SCANNED)
