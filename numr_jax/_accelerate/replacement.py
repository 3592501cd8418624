"""What a rule offers in place of an equation."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax.export import is_symbolic_dim

from numr_jax._arguments import NATIVE_DTYPES, is_native_float
from numr_jax._cuda import Declined

_SYMBOLIC_SIZE = 1 << 20  # an exported program is taken to be for large inputs


class Replacement(NamedTuple):
    """From an equation's operand types and parameters, a rule returns this or raises `Declined`.

    It returns None for an equation that is not worth a line in the report.
    """

    native: Callable[..., Sequence[Any]]  # from the equation's operands to its results
    # The work over the least for which a kernel pays. Calling one costs 0.2 to 1 microseconds,
    # which is more than XLA's own code takes on a few elements inside a loop.
    worth: float
    # Where the worth is not in proportion to a vmap's size, this gives it, from the factors by
    # which vmaps have enlarged the first operand and the results.
    worth_if_mapped: Callable[[int, int], float] | None = None

    def enlarged(self, size: int, shares_first: bool) -> "Replacement":
        """With the worth that it has under a vmap."""
        if not (before := self.worth_if_mapped):
            return self._replace(worth=self.worth * size)
        own = 1 if shares_first else size
        return Replacement(self.native, before(own, size), lambda i, j: before(i * own, j * size))


def volume(shape: Sequence[Any]) -> int:
    return math.prod(_SYMBOLIC_SIZE if is_symbolic_dim(size) else size for size in shape)


def require_native(*avals: Any, floats: bool = False) -> None:
    for aval in avals:
        if not (is_native_float(aval.dtype) if floats else aval.dtype in NATIVE_DTYPES):
            raise Declined(f"there is no kernel for {aval.dtype}")


def default_platform() -> str:
    device = jax.config.jax_default_device  # type: ignore[attr-defined]
    return getattr(device, "platform", device) or jax.default_backend()
