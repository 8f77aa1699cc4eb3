"""What someone types who comes from llama.cpp or Ollama works, or gets a message that shows the way."""

import os
import re
import shlex
import subprocess
import sys
import warnings

import pytest

from einloom._cli import advice
from einloom._cli.main import einloom
from tests.cli.processes import posix_only, read_until
from tests.support.adapters import write_lora
from tests.support.commands import refusal, run, succeed
from tests.support.gguf_files import tiny_gguf
from tests.support.models import tiny_folder


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("run llama3.2", "No such command 'run'. Use `einloom chat MODEL`"),
        ("pull llama3.2", "is downloaded when it is first used"),
        ("model.gguf", "A command comes first"),
        ("-m model.gguf -p Hi", "No such option '-m'. A command comes first"),
        ("serve", "Missing argument 'MODEL...'. MODEL is a GGUF file"),
        ("generate -m model.gguf -p Hi", "No such option '-m'. The model is the first argument"),
        ("serve -hf owner/name", "No such option '-hf'. The model is the first argument"),
        ("generate model.gguf -p Hi", "`einloom generate MODEL PROMPT`"),
        ("generate model.gguf Hi -n 5 -ngl 99", "No such option '-n'. Use --max-tokens N."),
        ("--debug generate model.gguf Hi -ngl 99 -n 5", "No such option '-ngl'. Use --device cuda"),
        ("chat model.gguf -c 512", "Use --context N."),
        ("chat model.gguf --temp=0.5", "No such option '--temp'. Use --temperature T."),
        ("serve model.gguf -np 4", "Leave it out"),
        ("convert folder --outfile model.gguf", "Use --out."),
        ("generate model.gguf what is a loom", "(is a loom). Put the prompt in quotes."),
        ("chat model.gguf Hi", "`einloom generate MODEL PROMPT` for one answer"),
        ("generate model.gguf '- an item'", "Put -- before a text that starts with a dash"),
        # Click's own guesses stay, where we have none.
        ("genrate", "Did you mean 'generate'?"),
        ("--verison", "Did you mean '--version'?"),
        ("chat model.gguf --histroy x", "'--history'"),
    ],
)
def test_a_habit_or_a_slip_is_shown_the_way(typed, message):
    assert message in refusal(*shlex.split(typed))


@pytest.mark.parametrize("typed", ["embed model -n", "finetune model -b", "info -m", "chat model -xyz"])
def test_no_advice_is_given_that_does_not_fit_the_command(typed):
    assert refusal(*typed.split()) == f"Error: No such option '{typed.split()[-1]}'."


def test_the_advice_names_only_what_exists():
    flags = {name: {flag for each in one.params for flag in each.opts} for name, one in einloom.commands.items()}
    assert not advice.COMMANDS.keys() & flags.keys()
    for text in (*advice.COMMANDS.values(), *advice.WITHOUT_A_FLAG.values()):
        for name, rest in re.findall(r"`einloom ([a-z]+)([^`]*)`", text):
            assert set(re.findall(r"--[a-z-]+", rest)) <= flags[name]
    for theirs, text in advice.OUR_FLAGS.items():
        ours = set(re.findall(r"--[a-z-]+", text))
        assert any(ours <= own and theirs not in own for own in flags.values()), theirs


def test_a_command_imports_neither_the_advice_nor_another_command():
    script = "import atexit, sys; atexit.register(lambda: print(*sys.modules)); import einloom._cli.main as m; m.main()"
    done = subprocess.run([sys.executable, "-c", script, "generate", "-h"], capture_output=True, text=True, check=True)
    imported = {name for name in (*einloom.commands, "advice") if f"einloom._cli.{name}" in done.stdout.split()}
    assert imported == {"generate"}


def test_no_summary_in_the_list_of_commands_is_cut():
    assert "..." not in succeed("--help").stdout.partition("Commands:")[2]


def test_a_format_may_be_spelt_in_capitals():
    lower, upper = (succeed("plan", tiny_folder(), "--shards", 1, "--quantize", name) for name in ("q8_0", "Q8_0"))
    assert upper.stdout == lower.stdout != run("plan", tiny_folder(), "--shards", 1).stdout


@pytest.mark.parametrize(
    ("kind", "is_adapted", "warns"), [("Q4_0", True, True), ("Q4_0", False, False), ("F16", True, False)]
)
def test_convert_warns_that_a_quantised_model_may_lose_its_adapter(tmp_path, kind, is_adapted, warns):
    source = tiny_gguf(tmp_path / "source.gguf", kind)
    adapter = ["--adapter", write_lora(tmp_path / "adapter")] if is_adapted else []
    with warnings.catch_warnings(record=True, action="always") as given:
        succeed("convert", source, *adapter, "--out", tmp_path / "tuned.gguf")
    assert any("lose most of what the adapter learnt" in str(each.message) for each in given) == warns


@posix_only
def test_bye_leaves_a_chat(start, terminal):
    ours, theirs = terminal
    process = start("chat", tiny_folder(), stdin=theirs, stderr=theirs)
    read_until(ours, b"> ")
    os.write(ours, b"/bye\r")
    assert (process.communicate(timeout=120)[0], process.returncode) == (b"", 0)
