"""The kernels for determinants and cofactors, whose derivatives hold at singular matrices too."""

from typing import Any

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


def _stock_determinant(a: jax.Array, *pivots: jax.Array, **_: Any) -> Results:
    diagonal = signed_diagonal(*((a, *pivots) if pivots else lax.linalg.lu(a)[:2]))
    mantissas, exponents = jnp.frexp(diagonal)
    # Halves multiply to zero in a large matrix, so their logarithms go into the exponent.
    size = jnp.log2(jnp.abs(jnp.where(mantissas == 0, 1, mantissas))).sum()
    exponent = exponents.sum() + jnp.floor(size).astype(exponents.dtype)
    mantissa = jnp.sign(mantissas).prod() * jnp.exp2(size - jnp.floor(size))
    plain = diagonal.prod()
    value = jnp.where(jnp.isfinite(plain) & (plain != 0), plain, jnp.ldexp(mantissa, exponent))
    return value, mantissa, exponent.astype(a.dtype)


def _differentiate_determinant(
    operands: Arrays, tangents: Arrays, **params: Any
) -> tuple[Results, Results]:
    """The mantissa takes the whole derivative of the logarithm, and the exponent none."""
    (a, *pivots), da, wanted = operands, tangents[0], params["wanted"]
    results = determinant(*operands, **params)
    if pivots:
        _, change = jax.jvp(lambda lu: signed_diagonal(lu, *pivots).prod(-1), [a], [da])
        return results, (change, None, None)
    return results, (
        (cofactors(a)[0] * da).sum((-2, -1)) if wanted[0] else None,
        results[1] * (inv(a)[0].mT * da).sum((-2, -1)) if wanted[1] else None,
        None,
    )


# From a, or (lu, pivots), to the determinant, and to it again as mantissa * 2**exponent.
determinant: Kernel = Kernel(
    "det",
    ranks=(2, 1),
    results=lambda a, *_, **__: [Core((), a.dtype)] * 3,
    reference=_stock_determinant,
    jvp=_differentiate_determinant,
)


def _rotate(a: jax.Array) -> tuple[jax.Array, ...]:
    """For a = U S V', cofactors(a) = det(U V) U cofactors(S) V'. Gives det(U V), U, S and V'."""
    u, s, vt = jnp.linalg.svd(a)
    return jnp.sign(jnp.linalg.det(matmul(u, vt)))[..., None, None], u, s, vt


def _stock_cofactors(a: jax.Array, **_: Any) -> Results:
    regular = jnp.linalg.inv(a).T * _stock_determinant(a)[0]

    def singular() -> jax.Array:
        sign, u, s, vt = _rotate(a)
        others = jnp.where(jnp.eye(len(s), dtype=bool), 1, s[None]).prod(-1)
        return sign * matmul(u * others[None], vt)

    return [lax.cond(jnp.isfinite(regular).all(), lambda: regular, singular)]


def _singular_change(a: jax.Array, da: jax.Array) -> jax.Array:
    """The cofactors' tangent, by way of a diagonal matrix: there each entry is a plain product."""
    sign, u, s, vt = _rotate(lax.stop_gradient(a))
    rotated = matmul(matmul(u.mT, da), vt.mT)
    same = jnp.expand_dims(jnp.eye(s.shape[-1], dtype=bool), range(a.ndim - 2))
    # Entry (i, j) is the product of the singular values other than those two.
    pairs = jnp.where(same[..., None, :] | same[..., None, :, :], 1, s[..., None, None, :]).prod(-1)
    pairs = jnp.where(same, 0, pairs)
    diagonal = (pairs * jnp.diagonal(rotated, axis1=-2, axis2=-1)[..., None, :]).sum(
        -1, keepdims=True
    )
    return sign * matmul(matmul(u, jnp.where(same, diagonal, -pairs * rotated.mT)), vt)


def _differentiate_cofactors(
    operands: Arrays, tangents: Arrays, **_: Any
) -> tuple[Results, Results]:
    """From C = det(a) inv(a)' follows dC = <inv(a)', da> C - C da' inv(a)', if there is one."""
    (a,), (da,), (c,) = operands, tangents, cofactors(*operands)
    if a.shape[-1] == 3:  # each row is the cross product of the other two
        rows = lambda a: jnp.cross(jnp.roll(a, -1, -2), jnp.roll(a, -2, -2))  # noqa: E731
        return [c], [jax.jvp(rows, [a], [da])[1]]
    if a.shape[-1] == 2:
        return [c], [
            jnp.flip(da, (-2, -1))
            * jnp.expand_dims(2 * jnp.eye(2, dtype=a.dtype) - 1, range(a.ndim - 2))
        ]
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
    return [c], [jnp.where(singular, special, regular)]


cofactors: Kernel = Kernel(
    "cofactors",
    ranks=(2,),
    results=lambda a, **_: [Core(a.shape, a.dtype)],
    reference=_stock_cofactors,
    jvp=_differentiate_cofactors,
)
