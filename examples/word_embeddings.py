"""Nearest words and per-dimension quantiles of real word embeddings, beside stock JAX.

Downloads sentence-transformers/all-MiniLM-L6-v2 (90 MB) from Hugging Face. Needs the extra
`examples`.
"""

import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors import safe_open

import numr_jax as nx

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
SHOWN_WORDS = ["king", "paris", "guitar", "seven"]
QUERY_COUNT = 256
NEIGHBOURS = 8
QUANTILES = np.array([0.01, 0.25, 0.5, 0.75, 0.99])


def load() -> tuple[list[str], jax.Array]:
    words = Path(hf_hub_download(MODEL, "vocab.txt")).read_text(encoding="utf-8").split("\n")
    with safe_open(hf_hub_download(MODEL, "model.safetensors"), "numpy") as weights:
        return words, jnp.asarray(weights.get_tensor("embeddings.word_embeddings.weight"))


def nearest(top_k: Callable[..., Any], unit: jax.Array, queries: jax.Array) -> jax.Array:
    return jax.vmap(lambda query: top_k(unit @ unit[query], NEIGHBOURS + 1)[1][1:])(queries)


def quantiles(sort: Callable[..., Any], embeddings: jax.Array) -> jax.Array:
    ranks = np.rint(QUANTILES * (len(embeddings) - 1)).astype(int)
    return jax.vmap(lambda dimension: sort(dimension)[ranks], in_axes=1)(embeddings)


def race(
    name: str, ours: Callable[..., Any], stock: Callable[..., Any], *inputs: Any
) -> np.ndarray:
    """Checks that both give the same result, prints both times, and returns the result."""
    calls = [lambda f=f: f(*inputs).block_until_ready() for f in (jax.jit(ours), jax.jit(stock))]
    result, expected = (np.asarray(call()) for call in calls)
    np.testing.assert_array_equal(result, expected)
    fast, slow = (1e3 * min(timeit.repeat(call, number=1, repeat=5)) for call in calls)
    print(f"\n{name}: numr_jax {fast:.1f} ms, stock JAX {slow:.1f} ms; identical results")
    return result


def main() -> None:
    words, embeddings = load()
    print("embeddings:", embeddings.shape, embeddings.dtype)
    unit = embeddings / jnp.linalg.norm(embeddings, axis=1, keepdims=True)
    queries = np.random.default_rng(0).integers(len(embeddings), size=QUERY_COUNT)
    queries[: len(SHOWN_WORDS)] = [words.index(word) for word in SHOWN_WORDS]

    name = f"neighbours of {QUERY_COUNT} words, with the matrix product"
    found = race(name, partial(nearest, nx.top_k), partial(nearest, jax.lax.top_k), unit, queries)
    for word, neighbours in zip(SHOWN_WORDS, found, strict=False):
        print(f"  {word}: {' '.join(words[i] for i in neighbours)}")

    name = "quantiles of each dimension"
    table = race(name, partial(quantiles, nx.sort), partial(quantiles, jnp.sort), embeddings)
    print(f"  at {QUANTILES}, dimension 0 has {table[0].round(3)}")


if __name__ == "__main__":
    main()
