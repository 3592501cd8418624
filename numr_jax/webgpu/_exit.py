"""Holds the interpreter's exit until JAX has run the programs that may still call back.

A callback into an interpreter that is shutting down aborts the process. JAX does not always wait
for such programs itself: before 0.12, not for those on several devices.
"""

import atexit
import functools
import os

import jax
import jax.numpy as jnp
from jax.extend.backend import backends


@functools.cache
def finish_programs_at_exit() -> None:
    atexit.register(_finish_programs, os.getpid())


def _finish_programs(owner: int) -> None:
    """Programs run in order on each device, and so do those that span several."""
    if os.getpid() != owner:  # a fork has none of JAX's threads
        return
    for client in backends().values():
        devices = tuple(client.local_devices())
        for group in {devices, *((device,) for device in devices)}:
            with jax.set_mesh(jax.sharding.Mesh(group, ("devices",))):
                jax.jit(lambda: jnp.zeros(()), out_shardings=jax.P())().block_until_ready()
