"""sort, argsort, sort_with_indices and top_k."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from numr_jax._arguments import as_array, as_axis, as_integer, check_index_range, default_int
from numr_jax._kernel import Core, Kernel, Results


@partial(jax.jit, static_argnames=("axis", "kind", "order", "stable", "descending"))
def sort(
    a: ArrayLike,
    axis: int | None = -1,
    *,
    kind: None = None,
    order: None = None,
    stable: bool = True,
    descending: bool = False,
) -> jax.Array:
    """Returns a sorted copy of an array, like `jax.numpy.sort`.

    Ties keep their input order in both directions. -0 ties with +0, and NaNs tie with each other
    and are greatest. The result holds the input's own bit patterns.

    Args:
      a: The array to sort.
      axis: The axis to sort along. None sorts the flattened array.
      kind, order: Must be None, as in JAX.
      stable: False frees the order of ties. It is no faster.
      descending: Whether the greatest element comes first.

    >>> nx.sort(jnp.array([[3, 1, 2], [0, 5, 4]]), descending=True).tolist()
    [[3, 2, 1], [5, 4, 0]]
    """
    _refuse_numpy_options(kind, order)
    return _sort(a, axis, descending, None, wanted=(True, False))[0]


@partial(jax.jit, static_argnames=("axis", "kind", "order", "stable", "descending", "dtype"))
def argsort(
    a: ArrayLike,
    axis: int | None = -1,
    *,
    kind: None = None,
    order: None = None,
    stable: bool = True,
    descending: bool = False,
    dtype: DTypeLike | None = None,
) -> jax.Array:
    """Returns the indices that sort an array, like `jax.numpy.argsort`.

    The arguments and the order are those of `sort`. `dtype` is the type of the indices; the default
    is JAX's default integer.

    >>> nx.argsort(jnp.array([2.5, -1.0, 2.5, 0.0])).tolist()
    [1, 3, 0, 2]
    """
    _refuse_numpy_options(kind, order)
    return _sort(a, axis, descending, dtype, wanted=(False, True))[1]


@partial(jax.jit, static_argnames=("axis", "descending"))
def sort_with_indices(
    a: ArrayLike, axis: int | None = -1, *, descending: bool = False
) -> tuple[jax.Array, jax.Array]:
    """Returns the results of `sort` and `argsort` from one pass.

    >>> values, indices = nx.sort_with_indices(jnp.array([30, 10, 20]))
    >>> values.tolist(), indices.tolist()
    ([10, 20, 30], [1, 2, 0])
    """
    return _sort(a, axis, descending, None, wanted=(True, True))


@partial(jax.jit, static_argnames=("k", "axis", "mode", "sorted"))
def top_k(
    a: ArrayLike, k: int, *, axis: int = -1, mode: str = "largest", sorted: bool = True
) -> tuple[jax.Array, jax.Array]:
    """Returns the k largest or smallest values and their int32 indices, like `jax.numpy.top_k`.

    Floats rank in IEEE total order: -NaN < -inf < -0 < +0 < +inf < +NaN. The lowest index wins a
    tie in both modes.

    Args:
      a: The array to select from.
      k: How many to select, from 0 to the length of the axis.
      axis: The axis to select along.
      mode: "largest" or "smallest".
      sorted: False frees the order of the results. It is no faster.

    >>> values, indices = nx.top_k(jnp.array([1.0, 9.0, 4.0, 9.0]), 3)
    >>> values.tolist(), indices.tolist()
    ([9.0, 9.0, 4.0], [1, 3, 2])
    """
    a = as_array("a", a)
    k = as_integer("k", k)
    axis = as_axis(axis, a.shape)
    length = a.shape[axis]
    if jnp.issubdtype(a.dtype, jnp.complexfloating):
        raise ValueError(f"a must be real, as top_k cannot rank complex numbers; got {a.dtype}")
    if mode not in ("largest", "smallest"):
        raise ValueError(f"mode must be 'largest' or 'smallest'; got {mode!r}")
    if k < 0 or k > length:
        raise ValueError(
            f"k must be between 0 and {length}, the length of axis {axis} of shape {a.shape};"
            f" got k={k}"
        )
    check_index_range(length, np.int32, "top_k has no other index type")
    values, indices = _top_k_kernel(
        a, wanted=(True, True), trailing=a.ndim - 1 - axis, k=k, descending=mode == "largest"
    )
    return values, indices


def _refuse_numpy_options(kind: None, order: None) -> None:
    for name, value in (("kind", kind), ("order", order)):
        if value is not None:
            raise TypeError(f"{name} is not supported and must be None; got {value!r}")


def _sort(
    a: ArrayLike,
    axis: int | None,
    descending: bool,
    dtype: DTypeLike | None,
    wanted: tuple[bool, bool],
) -> tuple[Any, Any]:
    a = as_array("a", a)
    if axis is None:
        a, axis = a.ravel(), 0
    axis = as_axis(axis, a.shape)
    # Going through an array gives JAX's own warning for a 64-bit dtype that is not enabled.
    dtype = default_int() if dtype is None else jnp.empty(0, dtype).dtype
    if wanted[1]:
        check_index_range(a.shape[axis], dtype, "use a wider dtype (int64 needs jax_enable_x64)")
    direct = jnp.issubdtype(dtype, jnp.integer) and dtype.itemsize >= 4
    values, indices = _sort_kernel(
        a,
        wanted=wanted,
        trailing=a.ndim - 1 - axis,
        descending=bool(descending),
        index_dtype=dtype if direct else default_int(),
    )
    return values, indices.astype(dtype) if wanted[1] else None


def _differentiate_selection(
    kernel: Kernel,
    a: jax.Array,
    tangent: jax.Array,
    *,
    wanted: Sequence[bool],
    **params: Any,
) -> tuple[Results, Results]:
    """Each value is a copy of one input, and so is its tangent."""
    if not wanted[0]:
        return kernel(a, wanted=wanted, **params), (None, None)
    axis = a.ndim - 1 - params["trailing"]
    check_index_range(a.shape[axis], default_int(), "its derivative needs jax_enable_x64")
    values, indices = kernel(a, wanted=(True, True), **params)
    return (values, indices), (take_in_bounds(tangent, indices, axis), None)


def take_in_bounds(a: jax.Array, indices: jax.Array, axis: int) -> jax.Array:
    return jnp.take_along_axis(
        a, indices, axis, mode="promise_in_bounds", wrap_negative_indices=False
    )


def _stock_sort(
    a: jax.Array, *, wanted: Sequence[bool], trailing: int, descending: bool, index_dtype: np.dtype
) -> Results:
    axis = a.ndim - 1 - trailing
    operands = [a]
    if wanted[1]:
        sharding = jax.typeof(a).sharding
        operands.append(lax.broadcasted_iota(index_dtype, a.shape, axis, out_sharding=sharding))

    # Reversing before as well as after keeps ties in input order.
    def orient(arrays: Sequence[jax.Array]) -> list[jax.Array]:
        return [lax.rev(array, (axis,)) if descending else array for array in arrays]

    results = orient(lax.sort(orient(operands), dimension=axis, is_stable=True))
    return results[0], results[-1]


_sort_kernel: Kernel = Kernel(
    "sort",
    ranks=(1,),
    results=lambda a, *, index_dtype, **_: (a, Core(a.shape, index_dtype)),
    reference=_stock_sort,
    jvp=lambda a, tangent, **params: _differentiate_selection(_sort_kernel, *a, *tangent, **params),
)


def _stock_top_k(
    a: jax.Array, *, wanted: Sequence[bool], trailing: int, k: int, descending: bool
) -> Results:
    def orient(array: jax.Array) -> jax.Array:
        if descending:
            return array
        return -array if jnp.issubdtype(array.dtype, jnp.floating) else ~array

    values, indices = lax.top_k(orient(a), k, axis=a.ndim - 1 - trailing)
    return orient(values), indices


_top_k_kernel: Kernel = Kernel(
    "top_k",
    ranks=(1,),
    results=lambda a, *, k, **_: (a._replace(shape=(k,)), Core((k,), np.int32)),
    reference=_stock_top_k,
    jvp=lambda a, tangent, **params: _differentiate_selection(
        _top_k_kernel, *a, *tangent, **params
    ),
)
