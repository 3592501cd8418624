"""Assembles a shader's source from .wgsl files and the constants of one problem."""

import re
from collections.abc import Mapping
from importlib.resources import files
from typing import Any, NamedTuple

# The body ends at the first closing brace that is indented like the `for`.
_UNROLLED_LOOP = re.compile(
    r"^( *)for \(var (\w+) = 0u; \2 < (\w+); \2\+\+\) \{  // unrolled\n(.*?)^\1\}\n",
    re.DOTALL | re.MULTILINE,
)


class Shader(NamedTuple):
    """The parts of a source. Constants are bools, ints, or named tuples that mirror a struct."""

    files: tuple[str, ...]
    constants: tuple[tuple[str, Any], ...]

    def source(self) -> str:
        lines = [f"const {name} = {_literal(value)};\n" for name, value in self.constants]
        texts = [files(__package__).joinpath(f"{name}.wgsl").read_text() for name in self.files]
        return _unroll("".join(lines + texts), dict(self.constants))


def _literal(value: Any) -> str:
    if isinstance(value, tuple):
        return f"{type(value).__name__}({', '.join(map(_literal, value))})"
    return str(value).lower() if isinstance(value, bool) else f"{value % 2**32}u"


def _unroll(text: str, constants: Mapping[str, Any]) -> str:
    """Writes out each loop that is marked `// unrolled`.

    WGSL cannot ask for that, and an array stays in registers only if all its indices are constant.
    """

    def write_out(loop: re.Match[str]) -> str:
        _, counter, bound, body = loop.groups()
        count = constants[bound] if bound in constants else int(bound.removesuffix("u"))
        body = _unroll(body, constants)
        return "".join(f"{{ const {counter} = {i}u;\n{body}}}\n" for i in range(count))

    return _UNROLLED_LOOP.sub(write_out, text)
