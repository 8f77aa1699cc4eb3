"""The Python in the manual runs, each page from top to bottom, and the examples learn."""

import os
import re
import runpy
import shlex
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.serving import serve_command

ROOT = Path(__file__).parents[1]
PAGES = [
    page for page in (*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))) if "```python" in page.read_text()
]


@contextmanager
def text_to_run(page):
    """The page on serving gets the server that its first command starts, on a free port."""
    text = page.read_text()
    if page.name != "serving.md":
        yield text
        return
    with serve_command(*re.search(r"^einloom serve (.*)$", text, re.MULTILINE)[1].split()) as (site, *_):
        yield text.replace("http://127.0.0.1:8000", site.url)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_runs_and_prints_what_its_comments_say(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", f"127.0.0.1,{os.environ.get('no_proxy', '')}")
    scope = {}
    with text_to_run(page) as text:
        for block in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
            exec(compile(block, page.name, "exec"), scope)
            printed = capsys.readouterr().out.splitlines()
            assert set(re.findall(r"^ *print\(.*\)  # (.*)$", block, re.MULTILINE)) <= set(printed)
        for command, shown in re.findall(r"^\$ (curl .*)\n(.*)$", text, re.MULTILINE) if shutil.which("curl") else ():
            printed = subprocess.run(shlex.split(command), capture_output=True, text=True, check=True).stdout
            assert all(part.strip() in printed for part in shown.split("..."))


def example(name):
    return runpy.run_path(str(ROOT / "examples" / f"{name}.py"))["main"]


def test_the_example_transformer_learns_its_task():
    assert example("reverse_digits")() > 0.95


def test_the_example_gpt_learns_more_than_how_often_each_byte_occurs():
    assert example("small_gpt")(steps=100) < 2.6  # counting bytes gives a loss above 3


def test_the_example_convolutional_network_learns_its_task():
    assert example("shapes_convnet")(steps=400) > 0.9
