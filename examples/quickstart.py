"""A first look: the same calls as in jax.numpy, under the same transformations."""

import jax
import jax.numpy as jnp

import numr_jax as nx

scores = jax.random.normal(jax.random.key(0), (4, 100_000))

best, where = nx.top_k(scores, 3)
print("the three best of each row:", best, "are at", where, sep="\n")


def trimmed_mean(row: jax.Array) -> jax.Array:
    tail = row.size // 10
    return nx.sort(row)[tail:-tail].mean()


means, gradients = jax.jit(jax.vmap(jax.value_and_grad(trimmed_mean)))(scores)
print("trimmed means:", means)
print("elements that each depends on:", jnp.count_nonzero(gradients, axis=1))
print("same order as jnp.argsort:", jnp.array_equal(nx.argsort(scores), jnp.argsort(scores)))
