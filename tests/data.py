"""Inputs for the tests, and comparison by bits."""

import jax.numpy as jnp
import numpy as np

FLOATS = [
    np.dtype(dtype)
    for dtype in (jnp.float8_e4m3fn, jnp.float8_e5m2, jnp.bfloat16, "float16", "float32", "float64")
]
INTEGERS = [np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)]
DTYPES = [np.dtype(bool), *INTEGERS, *FLOATS]

DISTRIBUTIONS = [
    "normal",
    "any bits",
    "few values",
    "specials",
    "sparse",
    "ascending",
    "descending",
    "organ pipe",
    "constant",
    "cluster",
    "nested clusters",
]


def bits_of(array):
    array = np.asarray(array)
    return array.view(f"u{array.dtype.itemsize}")


def special_values(dtype):
    """Both ends of the range and, for floats, zeros, subnormals, infinities and several NaNs."""
    unsigned = np.dtype(f"u{dtype.itemsize}")
    top = np.iinfo(unsigned).max >> 1
    magnitudes = [0, 0, 1, 2, top, top - 1]
    if dtype in FLOATS:
        largest = int(bits_of(np.array(jnp.finfo(dtype).max, dtype)))
        magnitudes += [min(largest + step, top) for step in range(3)]
    return np.array([*magnitudes, *(m + top + 1 for m in magnitudes)], unsigned).view(dtype)


def draw(shape, dtype, distribution="normal", seed=0):
    """Returns a NumPy array. Ordered distributions are ordered along the flattened array."""
    dtype, size, rng = np.dtype(dtype), int(np.prod(shape)), np.random.default_rng(seed)
    if dtype == np.bool_:
        return (draw(shape, np.uint8, distribution, seed) & 2).astype(bool)
    unsigned = np.dtype(f"u{dtype.itemsize}")
    any_bits = rng.integers(0, np.iinfo(unsigned).max, size, unsigned, endpoint=True)
    scale = 1 if dtype in FLOATS else 6 ** min(dtype.itemsize, 7)
    normal = rng.standard_normal(size) * scale
    normal = (normal if dtype in FLOATS else normal.astype(np.int64)).astype(dtype)
    ascending = normal[np.argsort(normal.astype(np.float64))]
    match distribution:
        case "normal":
            values = normal
        case "any bits":
            values = any_bits.view(dtype)
        case "few values":
            values = rng.choice(normal[:17], size) if size else normal
        case "specials":
            specials = rng.choice(special_values(dtype), rng.integers(1, 9))
            values = normal.copy()
            chosen = rng.random(size) < rng.choice([0.001, 0.1, 0.9])
            values[chosen] = rng.choice(specials, chosen.sum())
        case "sparse":  # as from multiplying by a mask, which leaves zeros of both signs
            values = (normal.astype(np.float64) * (rng.random(size) < 0.3)).astype(np.float32)
            values = values.astype(dtype) if dtype in FLOATS else normal * (values != 0)
        case "ascending":
            values = ascending
        case "descending":
            values = ascending[::-1]
        case "organ pipe":
            values = np.concatenate([ascending[::2], ascending[1::2][::-1]])
        case "constant":
            values = np.resize(any_bits[:1].view(dtype), size)
        case "cluster":  # most elements differ only in their low bits
            close = any_bits[:1] ^ (any_bits >> unsigned.type(rng.integers(1, 8 * dtype.itemsize)))
            values = np.where(rng.random(size) < 0.98, close, any_bits).view(dtype)
        case "nested clusters":  # crowded at every scale
            shifts = rng.integers(0, 8 * dtype.itemsize, size).astype(unsigned)
            values = (any_bits[:1] ^ (any_bits >> shifts)).view(dtype)
    return values.reshape(shape)


def assert_identical(actual, expected):
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_array_equal(bits_of(actual), bits_of(expected))


def as_numbers(array):
    """The same values in a dtype that NumPy orders reliably."""
    with np.errstate(invalid="ignore"):  # signalling NaNs
        return array.astype(np.float64) + 0 if array.dtype in FLOATS else array
