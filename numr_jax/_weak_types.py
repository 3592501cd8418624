"""Weak types, which `astype` drops."""

import jax
from jax.extend.core.primitives import convert_element_type_p


def weak_if_all(result: jax.Array, *arguments: jax.Array) -> jax.Array:
    """Gives `result` a weak type if every argument has one, as JAX's own operations do."""
    if not all(argument.weak_type for argument in arguments):
        return result
    return convert_element_type_p.bind(
        result, new_dtype=result.dtype, weak_type=True, sharding=None
    )
