"""Fast native kernels for JAX, with JAX's own signatures and results."""

from numr_jax._sorting import argsort, sort, sort_with_indices, top_k

__all__ = ["argsort", "sort", "sort_with_indices", "top_k"]
