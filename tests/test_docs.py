"""The Python samples in the README and the manual."""

import re
from pathlib import Path
from textwrap import dedent

import pytest

from tests.ops import marks_for

ROOT = Path(__file__).parent.parent
# A sample may be followed by what it prints.
SAMPLE = re.compile(r"```python\n(.*?)```(?:\s+```text\n(.*?) *```)?", re.DOTALL)


@pytest.mark.parametrize(
    ("code", "output"),
    [
        pytest.param(code, output, id=f"{page.stem} {i}", marks=marks_for(page.stem))
        for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
        for i, (code, output) in enumerate(SAMPLE.findall(page.read_text()))
    ],
)
def test_a_sample_runs_and_prints_what_the_page_shows(code, output, capsys, on_cpu):
    exec(compile(dedent(code), "sample.py", "exec"), {})
    assert capsys.readouterr().out == dedent(output)
