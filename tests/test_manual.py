"""The manual's examples run, each page from top to bottom, and the programs in examples/ learn.

An example gets real weights only where the page shows what they give. Any other gets a tiny model in their place.
"""

import json
import os
import re
import runpy
import shlex
import shutil
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

from einloom._cli.main import einloom
from einloom._server.listening import HttpServer
from tests.support.commands import run, succeed
from tests.support.gguf_files import tiny_gguf
from tests.support.manual import PAGES, ROOT, blocks, text_of
from tests.support.models import tiny_folder
from tests.support.serving import serve_command

SMOL_OF_ANY_SIZE = re.compile(r"HuggingFaceTB/SmolLM2-[\w.]+-Instruct")
SHOWN_OUTPUT = re.compile(r"^ *print\(.*\)  # (.*)$", re.MULTILINE)
TRUE_OF_ANY_WEIGHTS = {"engine.md"}
TRAINING_IN_PYTHON = {"encoders.md", "fine-tuning.md", "preferences-and-rewards.md"}

QUESTION, ANSWER = {"role": "user", "content": "Low tide?"}, {"role": "assistant", "content": "At six."}
THE_READERS_FILES = {
    "train.jsonl": json.dumps({"messages": [QUESTION, ANSWER]}),
    "test.jsonl": json.dumps({"messages": [QUESTION, ANSWER]}),
    "pairs.jsonl": json.dumps({"prompt": "Low tide?", "chosen": "At six.", "rejected": "Never."}),
    "faq.csv": "Question,Answer\nLow tide?,At six.\n",
}


def pages_with(pattern, slow=()):
    found = [
        pytest.param(page, id=page.name, marks=[pytest.mark.slow] if page.name in slow else [])
        for page in PAGES
        if re.search(pattern, text_of(page), re.MULTILINE)
    ]
    return pytest.mark.parametrize("page", found)


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", f"127.0.0.1,{os.environ.get('no_proxy', '')}")


def with_a_tiny_model(text):
    return SMOL_OF_ANY_SIZE.sub(tiny_folder().as_posix(), text)


@contextmanager
def text_to_run(page):
    """The page on serving gets the server that its first command starts, on a free port."""
    text = text_of(page)
    if page.name != "serving.md":
        yield text
        return
    with serve_command(*re.search(r"^einloom serve (.*)$", text, re.MULTILINE)[1].split()) as (site, *_):
        yield text.replace("http://127.0.0.1:8000", site.url)


@pages_with("^```python", slow=TRAINING_IN_PYTHON)
def test_the_python_runs_and_prints_what_its_comments_say(page, capsys):
    scope = {}
    with text_to_run(page) as text:
        sources = blocks(text, "python")
        for number, source in enumerate(sources):
            is_tiny = page.name in TRUE_OF_ANY_WEIGHTS or not any(map(SHOWN_OUTPUT.search, sources[number:]))
            exec(compile(with_a_tiny_model(source) if is_tiny else source, page.name, "exec"), scope)
            assert set(SHOWN_OUTPUT.findall(source)) <= set(capsys.readouterr().out.splitlines())
        for command, shown in re.findall(r"^\$ (curl .*)\n(.*)$", text, re.MULTILINE) if shutil.which("curl") else ():
            printed = subprocess.run(shlex.split(command), capture_output=True, text=True, check=True).stdout
            assert all(part.strip() in printed for part in shown.split("..."))


@pages_with(r"^\$ einloom")
def test_a_session_at_a_terminal_goes_as_shown(page):
    for line, shown in re.findall(r"^\$ (.*)\n((?:(?!\$ |```).*\n)*)", text_of(page), re.MULTILINE):
        match shlex.split(line):
            case ["cat", file] if Path(file).exists():
                assert Path(file).read_text() == shown
            case ["cat", file]:
                Path(file).write_text(shown)
            case ["einloom", *arguments, ">", file]:
                Path(file).write_text(succeed(*arguments).stdout)
            case ["einloom", *arguments]:
                assert succeed(*arguments).stdout == shown
            case _:
                pytest.fail(f"cannot run {line}")


def command_lines(page):
    """The words of each that calls einloom, with a tiny model or a tiny GGUF file for its source."""
    for script in blocks(text_of(page), "sh"):
        script = with_a_tiny_model(script).replace("$MODEL", tiny_folder().as_posix())
        for line in script.replace("owner/name:Q4_K_M", "model.gguf").splitlines():
            if "einloom" in (words := shlex.split(line, comments=True)):
                yield words


@pages_with(r"^(mpiexec .*)?einloom [a-z]+ \S*(MODEL|/|\.gguf)")
def test_the_commands_that_take_a_model_run(page, monkeypatch):
    """A server loads and tries its models, and then ends. Under mpiexec only the arguments are checked."""
    monkeypatch.setattr(HttpServer, "serve_until_signalled", lambda _server, _socket, on_ready: on_ready())
    for name, content in THE_READERS_FILES.items():
        Path(name).write_text(content)
    tiny_gguf(Path("model.gguf"), "Q8_0")

    lines = list(command_lines(page))
    assert lines
    for words in lines:
        name, *arguments = words[words.index("einloom") + 1 :]
        if words[0] == "mpiexec":
            einloom.commands[name].make_context(name, arguments)
        elif name != "serve":
            done = run(name, *arguments, stdin="Hello\n")
            assert done.exit_code == 0, done.stderr
        elif page.name != "serving.md":  # whose server the Python has
            assert "Serving" in succeed(name, *arguments, "--port", 0).stderr


def example(name):
    return runpy.run_path(str(ROOT / "examples" / f"{name}.py"))["main"]


@pytest.mark.slow
def test_the_example_transformer_learns_its_task():
    assert example("reverse_digits")() > 0.95


@pytest.mark.slow
def test_the_example_gpt_learns_more_than_how_often_each_byte_occurs():
    assert example("small_gpt")(steps=100) < 2.6  # counting bytes gives a loss above 3


@pytest.mark.slow
def test_the_example_convolutional_network_learns_its_task():
    assert example("shapes_convnet")(steps=400) > 0.9
