"""where."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from numr_jax._arguments import as_array
from numr_jax._kernel import Core, Kernel, Results
from numr_jax._nonzero import FillValue, nonzero


def where(
    condition: ArrayLike,
    x: ArrayLike | None = None,
    y: ArrayLike | None = None,
    *,
    size: int | None = None,
    fill_value: FillValue = None,
) -> Any:
    """Selects from `x` where `condition` is nonzero and from `y` elsewhere, like `jax.numpy.where`.

    All three broadcast. NaN is true, and -0 is false. With `condition` alone, this is `nonzero`.
    XLA cannot fuse this with the arithmetic around it: prefer `jnp.where` inside such a formula.

    >>> nx.where(jnp.array([[True], [False]]), jnp.array([1, 2]), 0).tolist()
    [[1, 2], [0, 0]]
    """
    if x is None and y is None:
        return nonzero(condition, size=size, fill_value=fill_value)
    if x is None or y is None:
        raise ValueError(f"x and y must be given together; got only {'y' if x is None else 'x'}")
    if size is not None or fill_value is not None:
        raise ValueError("size and fill_value apply only when x and y are not given")
    return _where(condition, x, y)


@jax.jit
def _where(condition: ArrayLike, x: ArrayLike, y: ArrayLike) -> jax.Array:
    condition, x, y = as_array("condition", condition), as_array("x", x), as_array("y", y)
    try:
        jnp.broadcast_shapes(condition.shape, x.shape, y.shape)
    except ValueError:
        raise ValueError(
            "condition, x and y must broadcast together;"
            f" got shapes {condition.shape}, {x.shape} and {y.shape}"
        ) from None
    dtype, weak_type = jax.dtypes.result_type(x, y, return_weak_type_flag=True)
    if jnp.issubdtype(dtype, jax.dtypes.extended):  # such as random keys
        return jnp.where(condition, x, y)
    return _kernel(condition, x.astype(dtype), y.astype(dtype), weak_type=weak_type)[0]


def _differentiate(
    operands: Sequence[jax.Array], tangents: Sequence[jax.Array | None], **params: Any
) -> tuple[Results, Results]:
    (result,) = _kernel(*operands, **params)
    if all(tangent is None for tangent in tangents[1:]):
        return [result], [None]

    dx, dy = (jnp.zeros((), result.dtype) if t is None else t for t in tangents[1:])
    return [result], _kernel(operands[0], dx, dy, **params)


def _transpose(cotangent: jax.Array, condition: jax.Array, *_: Any, **params: Any) -> Results:
    zero = jnp.zeros((), cotangent.dtype)
    (dx,), (dy,) = (
        _kernel(condition, *pair, **params) for pair in [(cotangent, zero), (zero, cotangent)]
    )
    return None, dx, dy


_kernel: Kernel = Kernel(
    "where",
    ranks=(0, 0, 0),
    results=lambda condition, x, y, *, weak_type, **_: [Core((), x.dtype, weak_type)],
    reference=lambda *operands, **_: [jnp.where(*operands)],
    jvp=_differentiate,
    transpose=_transpose,
)
