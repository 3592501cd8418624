"""Shared by the tests and by the examples in docstrings."""

import os
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import pytest
from hypothesis import HealthCheck, settings

import numr_jax
from numr_jax.webgpu._adapter import get_device

jax.config.update("jax_num_cpu_devices", 4)
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # parallel workers share a GPU
if jax.default_backend() == "gpu":  # or stock JAX, the reference, keeps ten bits of each factor
    jax.config.update("jax_default_matmul_precision", "highest")

settings.register_profile(
    "quick",
    max_examples=50,
    derandomize=True,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile(
    "long", settings.get_profile("quick"), max_examples=5000, derandomize=False
)
settings.load_profile("quick")


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--require-webgpu", action="store_true", help="fail without an adapter")


def pytest_itemcollected(item: pytest.Item) -> None:
    if item.path.parent.name == "webgpu":  # the examples in its docstrings
        item.add_marker("webgpu")


def pytest_runtest_setup(item: pytest.Item) -> None:
    if item.get_closest_marker("webgpu") and not item.config.getoption("--require-webgpu"):
        try:
            get_device()
        except (ImportError, RuntimeError) as error:
            pytest.skip(str(error))


@pytest.fixture
def back_end(request: pytest.FixtureRequest, monkeypatch: pytest.MonkeyPatch) -> str:
    """With the parameter "webgpu", puts that module's convolutions in place of the native ones."""
    for name in numr_jax.webgpu.__all__ if request.param == "webgpu" else ():
        monkeypatch.setattr(numr_jax, name, getattr(numr_jax.webgpu, name))
    return request.param


@pytest.fixture
def on_cpu() -> Iterator[None]:
    """For what only the CPU's kernels promise, on a machine that has a GPU too."""
    with jax.default_device(jax.devices("cpu")[0]), jax.default_matmul_precision(None):
        yield


@pytest.fixture(autouse=True)
def _docstring_names(doctest_namespace: dict) -> None:
    doctest_namespace.update(jax=jax, jnp=jnp, nx=numr_jax)
