"""Finds the process's WebGPU adapter. Only this module imports wgpu, and only when first asked."""

import functools
import threading
from typing import Any

from numr_jax.webgpu._device import Device

_OPENING = threading.Lock()


def request_adapter() -> Any:
    """Raises ImportError without wgpu, and RuntimeError without an adapter."""
    try:
        import wgpu
    except ImportError as error:
        raise ImportError(
            'numr_jax.webgpu needs the extra webgpu: in your clone, pip install ".[webgpu]"'
        ) from error
    try:
        return wgpu.gpu.request_adapter_sync(power_preference="high-performance")
    except (RuntimeError, ValueError) as error:
        raise RuntimeError(
            "numr_jax.webgpu found no WebGPU adapter: install the GPU's Vulkan driver (on Debian,"
            " mesa-vulkan-drivers, which also has a software one), or use numr_jax's own"
            f" convolutions. wgpu says: {error}"
        ) from error


def get_device() -> Device:
    with _OPENING:
        return _open_device()


@functools.cache
def _open_device() -> Device:
    return Device(request_adapter().request_device_sync())


def describe_adapter() -> str:
    """The adapter's name, or why there is none."""
    try:
        info = request_adapter().info
    except (ImportError, RuntimeError) as error:
        return f"unavailable. {error}"
    name = f"{info['device']} through {info['backend_type']}"
    is_software = info["adapter_type"] == "CPU"
    return f"{name}, a software adapter: far slower than the CPU kernels" if is_software else name
