"""Checks of the strides, dilations and paddings of convolutions. All run while tracing."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Number
from typing import Any

from jax.export import is_symbolic_dim

from numr_jax._arguments import as_integer
from numr_jax._conv_geometry import Axis, with_named_padding

type PerAxis = int | Sequence[int]
type Padding = str | int | Sequence[int | Sequence[int]]

_LIMIT = 2**31  # on strides, dilations and paddings, so that the kernels' positions cannot overflow


@dataclass(frozen=True)
class _NotAnInteger:
    """Keeps `jit` from taking 2.0 for the 2 of an earlier call, so that it is always refused."""

    value: Number

    def __repr__(self) -> str:
        return repr(self.value)


def hashable(value: Any) -> Any:
    if type(value) in (tuple, list, range, zip, map):
        return tuple(map(hashable, value))
    if isinstance(value, int):
        return int(value)
    if hasattr(value, "tolist"):
        return hashable(value.tolist())
    return _NotAnInteger(value) if isinstance(value, Number) else value


def per_axis(name: str, value: Any, rank: int, shapes: str) -> list[int]:
    values = value if isinstance(value, tuple) else (value,) * rank
    if len(values) != rank:
        raise ValueError(f"{name} must be an int or {rank} of them; got {value} with {shapes}")
    return [as_integer(name, item) for item in values]


def with_padding(axes: Sequence[Axis], padding: Any, shapes: str) -> list[Axis]:
    check_axes(axes, shapes)
    names = ("valid", "same", "causal")[: 4 - len(axes)]
    if isinstance(padding, str) and padding.lower() in names:
        if padding.lower() == "causal":
            return [axes[0]._replace(low=axes[0].reach)]
        return [with_named_padding(axis, padding) for axis in axes]
    entries = padding if isinstance(padding, tuple) else (padding,) * len(axes)
    if len(axes) == 1 and len(entries) == 2:
        entries = (entries,)
    pairs = [entry if isinstance(entry, tuple) else (entry, entry) for entry in entries]
    if len(pairs) != len(axes) or any([type(n) for n in pair] != [int, int] for pair in pairs):
        raise ValueError(
            f"padding must be one of {names}, an int, or for each of {len(axes)} axes an int or a"
            f" (low, high) pair; got {padding!r} with {shapes}"
        )
    return [
        axis._replace(low=low, high=high) for axis, (low, high) in zip(axes, pairs, strict=True)
    ]


def check_axes(axes: Sequence[Axis], shapes: str) -> None:
    names = {
        "taps": "the window",
        "stride": "stride",
        "dilation": "dilation",
        "input_dilation": "lhs_dilation",
    }
    for field, name in names.items():
        values = tuple(getattr(axis, field) for axis in axes)
        if not all(is_symbolic_dim(value) or 0 < value < _LIMIT for value in values):
            raise ValueError(f"{name} must be positive and below 2**31; got {values} with {shapes}")
    pairs = [(axis.low, axis.high) for axis in axes]
    if any(not is_symbolic_dim(n) and abs(n) >= _LIMIT for pair in pairs for n in pair):
        raise ValueError(f"padding must be below 2**31 in size; got {pairs} with {shapes}")
