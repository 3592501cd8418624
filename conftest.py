"""Shared by the tests and by the examples in docstrings."""

import os
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import pytest
from hypothesis import HealthCheck, settings

import numr_jax

jax.config.update("jax_num_cpu_devices", 4)
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # parallel workers share a GPU
if jax.default_backend() == "gpu":  # or stock JAX, the reference, keeps ten bits of each factor
    jax.config.update("jax_default_matmul_precision", "highest")

settings.register_profile(
    "quick",
    max_examples=100,
    derandomize=True,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile(
    "long", settings.get_profile("quick"), max_examples=5000, derandomize=False
)
settings.load_profile("quick")


@pytest.fixture
def on_cpu() -> Iterator[None]:
    """For what only the CPU's kernels promise, on a machine that has a GPU too."""
    with jax.default_device(jax.devices("cpu")[0]), jax.default_matmul_precision(None):
        yield


@pytest.fixture(autouse=True)
def _docstring_names(doctest_namespace: dict) -> None:
    doctest_namespace.update(jax=jax, jnp=jnp, nx=numr_jax)
