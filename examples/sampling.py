"""Top-k and top-p sampling of a language model's next tokens, over a 128k vocabulary."""

from functools import partial

import jax
import jax.numpy as jnp
from compare import OPTIONS, compare


def keep_nucleus(descending: jax.Array, p: float) -> jax.Array:
    """Masks all but the fewest of the likeliest tokens whose chances add up to `p`."""
    chances = jax.nn.softmax(descending)
    return jnp.where(jnp.cumsum(chances, -1) - chances < p, descending, -jnp.inf)


def choose(key: jax.Array, logits: jax.Array, tokens: jax.Array) -> jax.Array:
    return jnp.take_along_axis(tokens, jax.random.categorical(key, logits)[:, None], 1)[:, 0]


def sample_top_k_then_top_p(key: jax.Array, logits: jax.Array, k: int, p: float) -> jax.Array:
    best, tokens = jax.lax.top_k(logits, k)
    return choose(key, keep_nucleus(best, p), tokens)


def sample_top_p(key: jax.Array, logits: jax.Array, p: float) -> jax.Array:
    """Any number of tokens may be in the nucleus, so all are sorted."""
    tokens = jnp.argsort(logits, descending=True)
    chances = jax.nn.softmax(jnp.take_along_axis(logits, tokens, 1))
    totals = jnp.cumsum(chances, -1)
    nucleus = jnp.min(jnp.where(totals >= p, totals, 1), -1, keepdims=True)
    rank = (totals < nucleus * jax.random.uniform(key, nucleus.shape)).sum(-1, keepdims=True)
    return jnp.take_along_axis(tokens, rank, 1)[:, 0]


def main() -> None:
    key, shape = jax.random.key(0), (4, 5000) if OPTIONS.small else (32, 128_256)
    logits = 3 * jax.random.normal(jax.random.key(1), shape)
    compare("top-k, then top-p", partial(sample_top_k_then_top_p, k=50, p=0.9), key, logits)
    compare("top-p alone", partial(sample_top_p, p=0.9), key, logits)


if __name__ == "__main__":
    main()
