"""The kernels for determinants and cofactors, whose derivatives hold at singular matrices too."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from numr_jax._kernel import Core, Kernel, Results
from numr_jax._solver_kernels import Arrays, checked_pivots, inv, matmul


def signed_diagonal(lu: jax.Array, pivots: jax.Array) -> jax.Array:
    """Its product is the determinant."""
    n = lu.shape[-1]
    swapped = checked_pivots(pivots, n) != jnp.expand_dims(jnp.arange(n), range(pivots.ndim - 1))
    return jnp.diagonal(lu, axis1=-2, axis2=-1) * jnp.where(swapped, -1, 1).astype(lu.dtype)


def _stock(a: jax.Array, *pivots: jax.Array, wanted: Sequence[bool]) -> Results:
    diagonal = signed_diagonal(*((a, *pivots) if pivots else lax.linalg.lu(a)[:2]))
    mantissas, exponents = jnp.frexp(diagonal)
    # Halves multiply to zero in a large matrix, so their logarithms go into the exponent.
    size = jnp.log2(jnp.abs(jnp.where(mantissas == 0, 1, mantissas))).sum()
    exponent = exponents.sum() + jnp.floor(size).astype(exponents.dtype)
    mantissa = jnp.sign(mantissas).prod() * jnp.exp2(size - jnp.floor(size))
    plain = diagonal.prod()
    value = jnp.where(jnp.isfinite(plain) & (plain != 0), plain, jnp.ldexp(mantissa, exponent))
    inverse = jnp.linalg.inv(a).T if any(wanted[3:]) else a
    cofactors = _stock_cofactors(a, value * inverse) if wanted[3] else None
    return value, mantissa, exponent.astype(a.dtype), cofactors, inverse


def _other_products(x: jax.Array) -> jax.Array:
    """Entry i is the product of all entries but that one, along the last axis."""
    same = jnp.expand_dims(jnp.eye(x.shape[-1], dtype=bool), range(x.ndim - 1))
    return jnp.where(same, 1, x[..., None, :]).prod(-1)


def _rotate(a: jax.Array) -> tuple[jax.Array, ...]:
    """For a = U S V', cofactors(a) = det(U V) U cofactors(S) V'. Gives det(U V), U, S and V'."""
    u, s, vt = jnp.linalg.svd(a)
    return jnp.sign(jnp.linalg.det(matmul(u, vt)))[..., None, None], u, s, vt


def _stock_cofactors(a: jax.Array, regular: jax.Array) -> jax.Array:
    def singular() -> jax.Array:
        sign, u, s, vt = _rotate(a)
        return sign * matmul(u * _other_products(s)[None], vt)

    return lax.cond(jnp.isfinite(regular).all(), lambda: regular, singular)


def _singular_change(a: jax.Array, da: jax.Array) -> jax.Array:
    """The cofactors' tangent, by way of a diagonal matrix: there each entry is a plain product."""
    sign, u, s, vt = _rotate(a)
    rotated = matmul(matmul(u.mT, da), vt.mT)
    same = jnp.expand_dims(jnp.eye(s.shape[-1], dtype=bool), range(a.ndim - 2))
    # Entry (i, j) is the product of the singular values other than those two.
    pairs = jnp.where(same[..., None, :] | same[..., None, :, :], 1, s[..., None, None, :]).prod(-1)
    pairs = jnp.where(same, 0, pairs)
    diagonal = (pairs * jnp.diagonal(rotated, axis1=-2, axis2=-1)[..., None, :]).sum(
        -1, keepdims=True
    )
    return sign * matmul(matmul(u, jnp.where(same, diagonal, -pairs * rotated.mT)), vt)


def _cofactor_change(a: jax.Array, c: jax.Array, da: jax.Array) -> jax.Array:
    """From C = det(a) inv(a)' follows dC = <inv(a)', da> C - C da' inv(a)', if there is one."""
    if a.shape[-1] == 3:  # each row is the cross product of the other two
        rows = lambda a: jnp.cross(jnp.roll(a, -1, -2), jnp.roll(a, -2, -2))  # noqa: E731
        return jax.jvp(rows, [a], [da])[1]
    if a.shape[-1] == 2:
        signs = jnp.expand_dims(2 * jnp.eye(2, dtype=a.dtype) - 1, range(a.ndim - 2))
        return jnp.flip(da, (-2, -1)) * signs
    # The two terms cancel as a nears a singular matrix, and lose all digits to rounding.
    fixed = lax.stop_gradient(a)
    sizes = [jnp.abs(x).max((-2, -1), keepdims=True, initial=0) for x in (fixed, inv(fixed)[0])]
    singular = ~(sizes[0] * sizes[1] < jnp.finfo(a.dtype).eps ** -0.5) & jnp.isfinite(sizes[0])
    identity = jnp.expand_dims(jnp.eye(a.shape[-1], dtype=a.dtype), range(a.ndim - 2))
    inverse = inv(jnp.where(singular, identity, a))[0].mT
    regular = (inverse * da).sum((-2, -1), keepdims=True) * c - matmul(matmul(c, da.mT), inverse)
    special = lax.cond(
        singular.any(), _singular_change, lambda a, da: 0 * da, jnp.where(singular, a, identity), da
    )
    return jnp.where(singular, special, regular)


def _differentiate(
    operands: Arrays, tangents: Arrays, *, wanted: Sequence[bool]
) -> tuple[Results, Results]:
    """The mantissa takes the whole derivative of the logarithm, and the exponent none."""
    (a, *pivots), da = operands, tangents[0]
    changes: list[jax.Array | None] = [None] * 5
    if pivots:
        changes[0] = (
            _other_products(signed_diagonal(a, *pivots)) * signed_diagonal(da, *pivots)
        ).sum(-1)
        return _kernel(*operands, wanted=wanted), changes
    results = _kernel(a, wanted=(*wanted[:3], wanted[0] or wanted[3], wanted[1] or wanted[4]))
    _, mantissa, _, cofactors, inverse = results
    if wanted[0]:
        changes[0] = (cofactors * da).sum((-2, -1))
    if wanted[1]:
        changes[1] = mantissa * (inverse * da).sum((-2, -1))
    if wanted[3]:
        changes[3] = _cofactor_change(a, cofactors, da)
    if wanted[4]:
        changes[4] = -matmul(matmul(inverse, da.mT), inverse)
    return results, changes


# From one factorisation: the determinant, the same as mantissa * 2**exponent, and the gradient of
# either: the cofactors, or the transposed inverse.
_kernel: Kernel = Kernel(
    "det",
    ranks=(2, 1),
    results=lambda a, *_, **__: [Core((), a.dtype)] * 3 + [Core(a.shape, a.dtype)] * 2,
    reference=_stock,
    jvp=_differentiate,
)


def determinant(a: jax.Array, *pivots: jax.Array) -> jax.Array:
    """Of a matrix or, with pivots, of its LU factorisation."""
    return _kernel(a, *pivots, wanted=(True, False, False, False, False))[0]


def scaled_determinant(a: jax.Array) -> list[jax.Array]:
    """The determinant's mantissa and binary exponent, which cannot overflow."""
    return _kernel(a, wanted=(False, True, True, False, False))[1:3]
