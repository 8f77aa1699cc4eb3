"""The Python in the manual runs, each page from top to bottom, and the example learns."""

import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [
    page for page in (*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))) if "```python" in page.read_text()
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_runs_and_prints_what_its_comments_say(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    scope = {}
    for block in re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL):
        exec(compile(block, page.name, "exec"), scope)
        printed = capsys.readouterr().out.splitlines()
        assert set(re.findall(r"^ *print\(.*\)  # (.*)$", block, re.MULTILINE)) <= set(printed)


def test_the_example_transformer_learns_its_task():
    assert runpy.run_path(str(ROOT / "examples" / "reverse_digits.py"))["main"]() > 0.95
