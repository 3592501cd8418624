"""The kernel for determinants and cofactors, whose derivatives hold at singular matrices too."""

from collections.abc import Callable, Sequence
from functools import reduce
from itertools import combinations, permutations
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from numr_jax._kernel import Core, Kernel, Results
from numr_jax._small_products import matmul
from numr_jax._solver_kernels import Arrays, checked_pivots, constant_like

# The largest matrix whose cofactors are written out as polynomials. Derivatives of `det` up to this
# order are right at any rank, and all of them where the rank falls short by no more than this.
_EXPANDED = 4


class _Parts(NamedTuple):
    """The kernel's results, from one factorisation. Only one of the last two can be had."""

    value: Any = None
    mantissa: Any = None  # the value is mantissa * 2**exponent, which cannot overflow
    exponent: Any = None
    cofactors: Any = None  # the value's gradient
    inverse: Any = None  # transposed: the gradient of the value's logarithm


def _compute(*operands: jax.Array, **wanted: bool) -> _Parts:
    return _Parts(*_kernel(*operands, wanted=_Parts(**wanted)))


def determinant(a: jax.Array, *pivots: jax.Array) -> jax.Array:
    """Of a matrix or, with pivots, of its LU factorisation."""
    return _compute(a, *pivots, value=True).value


@jax.custom_jvp
def log_determinant(a: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The determinant's sign, and the logarithm of its size."""
    return _sign_and_logarithm(_compute(a, mantissa=True, exponent=True))


def _sign_and_logarithm(parts: _Parts) -> tuple[jax.Array, jax.Array]:
    logarithm = jnp.log(jnp.abs(parts.mantissa)) + parts.exponent * np.log(2).item()
    return jnp.sign(parts.mantissa), logarithm


@log_determinant.defjvp
def _differentiate_logarithm(operands: Arrays, tangents: Arrays) -> Any:
    """By way of the mantissa, a Hessian would have two more terms, which cancel."""
    parts = _compute(*operands, mantissa=True, exponent=True, inverse=True)
    sign, logarithm = _sign_and_logarithm(parts)
    return (sign, logarithm), (jnp.zeros_like(sign), (parts.inverse * tangents[0]).sum((-2, -1)))


def signed_diagonal(lu: jax.Array, pivots: jax.Array) -> jax.Array:
    """Its product is the determinant."""
    n = lu.shape[-1]
    swapped = checked_pivots(pivots, n) != constant_like(jnp.arange(n), pivots)
    return jnp.diagonal(lu, axis1=-2, axis2=-1) * jnp.where(swapped, -1, 1).astype(lu.dtype)


def _times_power_of_two(x: jax.Array, exponent: jax.Array) -> jax.Array:
    """Three finite factors cover every exponent whose result is not 0 or infinite."""
    info = jnp.finfo(x.dtype)
    for _ in range(3):
        part = jnp.clip(exponent, info.minexp, info.maxexp - 1)
        bits = (part.astype(f"int{info.bits}") + (info.maxexp - 1)) << info.nmant
        x, exponent = x * lax.bitcast_convert_type(bits, x.dtype), exponent - part
    return x


def _log2_size(x: jax.Array) -> jax.Array:
    """A constant, and 0 where it would not be finite."""
    size = jnp.abs(lax.stop_gradient(x))
    return jnp.log2(jnp.where(jnp.isfinite(size) & (size > 0), size, 1))


def _balanced(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Splits x into factors and exponents, such that products of adjacent factors are near 1."""
    totals = jnp.round(jnp.cumsum(_log2_size(x), -1))
    exponents = totals - _shifted(totals, 0)
    return _times_power_of_two(x, -exponents), exponents


def _shifted(x: jax.Array, first: int) -> jax.Array:
    return jnp.concatenate([jnp.full_like(x[..., :1], first), x[..., :-1]], -1)


def _other_products(x: jax.Array) -> jax.Array:
    """Entry i is the product of all entries but that one, along the last axis."""
    factors, exponents = _balanced(x)
    before, after = (_shifted(jnp.cumprod(f, -1), 1) for f in (factors, factors[..., ::-1]))
    others = exponents.sum(-1, keepdims=True) - exponents
    return _times_power_of_two(before * after[..., ::-1], others)


def _expanded_cofactors(a: jax.Array) -> jax.Array:
    """By Leibniz's formula, with each minor's rows and columns in cyclic order."""
    n = a.shape[-1]
    tiled = jnp.tile(a, (2, 2))
    total = jnp.zeros_like(a)
    for order in permutations(range(1, n)):
        factors = (tiled[..., i : i + n, j : j + n] for i, j in enumerate(order, 1))
        sign = (-1) ** sum(i > j for i, j in combinations(order, 2))
        total += reduce(jnp.multiply, factors, sign)
    return total * constant_like((-1) ** ((n - 1) * np.indices((n, n)).sum(0)), a)


def _lift(a: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """For `a` with elements up to 1, returns (b - a, u, v) where b = a + u v' is far from singular.

    u and v are zero if `a` already is. Otherwise they are its last singular vectors. If those are
    too few, b also differs by rounding errors, so that it has an inverse at least.
    """
    eps = float(jnp.finfo(a.dtype).eps)
    # Each order of derivative after the first loses this factor in accuracy to cancellation.
    regular = jnp.abs(_compute(a, inverse=True).inverse).max((-2, -1)) < eps ** (-1 / 3)
    needed = (~regular & jnp.isfinite(a).all((-2, -1)))[..., None, None]

    def decompose() -> Any:
        u, s, vt = jnp.linalg.svd(jnp.where(needed, a, 0))
        last = constant_like(jnp.arange(a.shape[-1]) >= a.shape[-1] - _EXPANDED, s) > 0
        lifts = jnp.where(last, 1, jnp.maximum(8 * eps * jnp.maximum(s[..., :1], 1) - s, 0))
        u = jnp.where(needed, u, 0) * lifts[..., None, :]
        return matmul(u, vt), u[..., -_EXPANDED:], vt.mT[..., -_EXPANDED:]

    zeros = jnp.zeros_like(a)
    return _only_if(
        needed.any(), decompose, (zeros, zeros[..., :_EXPANDED], zeros[..., :_EXPANDED])
    )


def _only_if(needed: jax.Array, compute: Callable[[], Any], otherwise: Any) -> Any:
    """Unlike a conditional, a loop that runs once or never is skipped under vmap too."""
    return lax.while_loop(
        lambda state: state[0], lambda state: (state[0] & False, compute()), (needed, otherwise)
    )[1]


@jax.custom_batching.custom_vmap
def _anywhere(flags: jax.Array) -> jax.Array:
    """Over mapped axes too: a mapped conditional runs both branches, and fails on a mesh."""
    return flags.any()


_anywhere.def_vmap(lambda _size, _mapped, flags: (_anywhere(flags), False))


def _cofactors(a: jax.Array) -> jax.Array:
    """The cofactors, in a form whose derivatives do not divide by small singular values.

    With a = b - u v' and the small matrix m = I - v' inv(b) u, Woodbury's identity gives
    adj(a) = det(b) (det(m) inv(b) + inv(b) u adj(m) v' inv(b)), for any constant u and v.
    """
    if a.shape[-1] <= _EXPANDED:
        return _expanded_cofactors(a)
    exponents = []
    for axis in (-1, -2):  # scaling a row or a column only scales the other ones' cofactors
        exponents.append(jnp.ceil(_log2_size(jnp.abs(a).max(axis, keepdims=True))))
        a = _times_power_of_two(a, -exponents[-1])
    lift, u, v = _lift(lax.stop_gradient(a))
    b = _compute(a + lift, mantissa=True, exponent=True, inverse=True)

    def corrected(inverse: jax.Array) -> jax.Array:
        left, right = matmul(inverse, v), matmul(u, inverse, transposed_a=True)
        m = constant_like(np.eye(_EXPANDED), a) - matmul(left, u, transposed_a=True)
        small = _expanded_cofactors(m)
        det_m = (m * small)[..., :1, :].sum(-1, keepdims=True)
        return det_m * inverse + matmul(matmul(left, small), right)

    scaled = lax.cond(_anywhere(u != 0), corrected, lambda inverse: inverse, b.inverse)
    others = sum(e.sum((-2, -1), keepdims=True) - e for e in exponents)
    return _times_power_of_two(
        b.mantissa[..., None, None] * scaled, b.exponent[..., None, None] + others
    )


def _differentiate(
    operands: Arrays, tangents: Arrays, *, wanted: Sequence[bool]
) -> tuple[Results, Results]:
    """The mantissa takes the whole derivative of the logarithm, and the exponent none."""
    (a, *pivots), da, want = operands, tangents[0], _Parts(*wanted)
    if pivots:
        terms = _other_products(signed_diagonal(a, *pivots)) * signed_diagonal(da, *pivots)
        return _kernel(*operands, wanted=want), _Parts(terms.sum(-1))
    gradients = {
        "cofactors": want.value or want.cofactors,
        "inverse": want.mantissa or want.inverse,
    }
    parts = _compute(a, **want._asdict() | gradients)
    return parts, _Parts(
        value=(parts.cofactors * da).sum((-2, -1)) if want.value else None,
        mantissa=parts.mantissa * (parts.inverse * da).sum((-2, -1)) if want.mantissa else None,
        cofactors=jax.jvp(_cofactors, [a], [da])[1] if want.cofactors else None,
        inverse=-matmul(matmul(parts.inverse, da, transposed_b=True), parts.inverse)
        if want.inverse
        else None,
    )


def _stock(a: jax.Array, *pivots: jax.Array, wanted: Sequence[bool]) -> Results:
    want = _Parts(*wanted)
    factors, exponents = _balanced(
        signed_diagonal(*((a, *pivots) if pivots else lax.linalg.lu(a)[:2]))
    )
    mantissa, exponent = jnp.cumprod(factors)[-1:].prod(), exponents.sum()
    value = _times_power_of_two(mantissa, exponent)
    inverse: Any = jnp.linalg.inv(a).T if want.cofactors or want.inverse else None
    cofactors = _stock_cofactors(a, value * inverse) if want.cofactors else None
    return _Parts(value, mantissa, exponent, cofactors, inverse)


def _stock_cofactors(a: jax.Array, regular: jax.Array) -> jax.Array:
    def singular() -> jax.Array:
        """For a = U S V', cofactors(a) = det(U V) U cofactors(S) V'."""
        u, s, vt = jnp.linalg.svd(a)
        return jnp.sign(jnp.linalg.det(matmul(u, vt))) * matmul(u * _other_products(s)[None], vt)

    return _only_if(~jnp.isfinite(regular).all(), singular, regular)


_kernel: Kernel = Kernel(
    "det",
    ranks=(2, 1),
    results=lambda a, *_, **__: [Core((), a.dtype)] * 3 + [Core(a.shape, a.dtype)] * 2,
    reference=_stock,
    jvp=_differentiate,
)
