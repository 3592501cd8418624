"""Weak types, which `astype` drops."""

from typing import Any

import jax
from jax.extend.core.primitives import convert_element_type_p


def with_type_of(aval: Any, result: jax.Array) -> jax.Array:
    """Gives `result` the dtype of `aval`, weak or not as that is."""
    if (result.dtype, result.weak_type) == (aval.dtype, aval.weak_type):
        return result
    return convert_element_type_p.bind(
        result, new_dtype=aval.dtype, weak_type=aval.weak_type, sharding=None
    )


def weak_if_all(result: jax.Array, *arguments: jax.Array) -> jax.Array:
    """Gives `result` a weak type if every argument has one, as JAX's own operations do."""
    if not all(argument.weak_type for argument in arguments):
        return result
    return with_type_of(jax.typeof(result).update(weak_type=True), result)
