"""unique and count_unique."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from numr_jax._arguments import as_array, as_axis, as_size, check_index_range, default_int
from numr_jax._data_dependent import concrete, trim
from numr_jax._kernel import Core, Kernel, Results
from numr_jax._sorting import take_in_bounds


def unique(
    ar: ArrayLike,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    *,
    equal_nan: bool = True,
    size: int | None = None,
    fill_value: ArrayLike | None = None,
    sorted: bool = True,
) -> Any:
    """Returns the sorted distinct values of an array, like `jax.numpy.unique`.

    Each value is its first occurrence, and so is its derivative.

    Args:
      ar: The array, which is flattened unless `axis` is given.
      return_index: Whether to return the position of each value's first occurrence too.
      return_inverse: Whether to return, for each element, the position of its value too.
      return_counts: Whether to return how often each value occurs too.
      axis: Finds the distinct slices along this axis, with stock JAX.
      equal_nan: Whether all NaNs count as one value.
      size: How many values to return, cut short or padded. Required under `jit` and `vmap`.
      fill_value: What to pad the values with. The default is the least of them.
      sorted: Has no effect, as in JAX.

    >>> values, counts = nx.unique(jnp.array([4, 2, 4, 4]), return_counts=True)
    >>> values.tolist(), counts.tolist()
    ([2, 4], [1, 3])
    """
    ar = as_array("ar", ar)
    size = None if size is None else as_size("size", size)
    axis = None if axis is None else as_axis(axis, ar.shape)
    extras = (bool(return_index), bool(return_inverse), bool(return_counts))
    if ar.size == 0 or (axis is not None and ar.ndim > 1):
        options = {"equal_nan": equal_nan, "size": size, "fill_value": fill_value}
        return jnp.unique(ar, *extras, axis, **options)  # type: ignore[arg-type]

    *results, distinct = _unique(
        ar, None if size is None else fill_value, extras, bool(equal_nan), size
    )
    if size is None:
        count = int(concrete(distinct, "unique", "size"))
        for i in (0, 1, 3):
            results[i] = None if results[i] is None else trim(results[i], count)
    present = tuple(result for result in results if result is not None)
    return present if any(extras) else present[0]


@jax.jit
def count_unique(ar: ArrayLike) -> jax.Array:
    """Returns the length that `unique(ar)` would have. It needs no `size` under `jit`.

    >>> int(nx.count_unique(jnp.array([[4.0, 2.0], [jnp.nan, jnp.nan]])))
    3
    """
    ar = as_array("ar", ar)
    if ar.size == 0:
        return jnp.zeros((), default_int())
    return _call(ar, (False, False, False, False, True), True, 0, pad=False)[4]


@partial(jax.jit, static_argnums=(2, 3, 4))
def _unique(
    ar: jax.Array,
    fill_value: ArrayLike | None,
    extras: tuple[bool, ...],
    equal_nan: bool,
    size: int | None,
) -> list[Any]:
    """Without a `size`, leaves room for every element and pads only the values."""
    capacity = ar.size if size is None else size
    wanted = (True, *extras, size is None or fill_value is not None)
    values, index, inverse, counts, distinct = _call(
        ar, wanted, equal_nan, capacity, size is not None
    )
    if size is not None and fill_value is not None:
        fill = as_array("fill_value", fill_value).astype(values.dtype)
        values = jnp.where(jnp.arange(size) < distinct, values, fill)
    inverse = None if inverse is None else inverse.reshape(ar.shape)
    return [values, index, inverse, counts, distinct if size is None else None]


def _call(
    ar: jax.Array, wanted: Sequence[bool], equal_nan: bool, size: int, pad: bool
) -> list[Any]:
    if any(wanted[1:]):
        check_index_range(ar.size + 1, default_int(), "int64 indices need jax_enable_x64")
    return _kernel(
        ar.ravel(), wanted=wanted, equal_nan=equal_nan, size=size, pad=pad, dtype=default_int()
    )


def _results(ar: Core, *, size: int, dtype: Any, **_: Any) -> list[Core]:
    per_value = Core((size,), dtype)
    return [
        ar._replace(shape=(size,)),
        per_value,
        Core(ar.shape, dtype),
        per_value,
        Core((), dtype),
    ]


def _stock(ar: jax.Array, *, equal_nan: bool, size: int, dtype: Any, **_: Any) -> Results:
    values, *indices = jnp.unique(ar, True, True, True, equal_nan=equal_nan, size=size)
    index, inverse, counts = (array.astype(dtype) for array in indices)
    return values, index, inverse, counts, inverse.max() + 1


def _differentiate(
    operands: Sequence[jax.Array],
    tangents: Sequence[jax.Array],
    *,
    wanted: Sequence[bool],
    **params: Any,
) -> tuple[Results, Results]:
    if not wanted[0]:
        return _kernel(*operands, wanted=wanted, **params), [None] * 5
    # Padding makes every first index a valid one.
    results = _kernel(*operands, wanted=(True, True, *wanted[2:]), **{**params, "pad": True})
    return results, [take_in_bounds(tangents[0], results[1], -1), None, None, None, None]


# Gives the values, first indices, inverse, counts, and the number of distinct values.
_kernel: Kernel = Kernel(
    "unique", ranks=(1,), results=_results, reference=_stock, jvp=_differentiate
)
