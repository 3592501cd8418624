"""Shared by the tests and by the examples in docstrings."""

import os

import jax
import jax.numpy as jnp
import pytest
from hypothesis import HealthCheck, settings

import numr_jax

jax.config.update("jax_num_cpu_devices", 4)
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # parallel workers share a GPU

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


@pytest.fixture(autouse=True)
def _docstring_names(doctest_namespace: dict) -> None:
    doctest_namespace.update(jax=jax, jnp=jnp, nx=numr_jax)
