"""What `explain` returns."""

from typing import NamedTuple


class Finding(NamedTuple):
    """What became of one operation. A loop's body counts once."""

    operation: str
    operands: str
    source: str  # the line of the program that it comes from
    reason: str | None  # why it was left to stock JAX

    @property
    def native(self) -> bool:
        return self.reason is None


class Report(tuple[Finding, ...]):
    """The findings in program order. It prints as a table."""

    def __repr__(self) -> str:
        if not self:
            return "No operation was found that numr_jax has a kernel for."
        rows = [("operation", "operands", "source", "runs on")] + [
            (*row[:3], "native kernel" if row.native else f"stock JAX: {row.reason}")
            for row in self
        ]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join(
            [*lines, f"{sum(row.native for row in self)} of {len(self)} run on native kernels."]
        )
