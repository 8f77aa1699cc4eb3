"""What someone types who comes from llama.cpp or Ollama works, or gets a message that shows the way."""

import os
import re
import shlex
import subprocess
import sys

import pytest

from einloom._cli import advice
from einloom._cli.main import einloom
from tests.cli.processes import COMMAND, posix_only, read_until
from tests.support.commands import refusal, run, succeed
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


def test_a_command_that_is_typed_rightly_does_not_import_the_advice():
    done = subprocess.run([sys.executable, "-X", "importtime", *COMMAND[1:], "generate", "-h"], capture_output=True)
    assert done.returncode == 0 and b"_cli.generate" in done.stderr and b"_cli.advice" not in done.stderr


def test_no_summary_in_the_list_of_commands_is_cut():
    assert "..." not in succeed("--help").stdout.partition("Commands:")[2]


def test_a_format_may_be_spelt_in_capitals():
    lower, upper = (succeed("plan", tiny_folder(), "--shards", 1, "--quantize", name) for name in ("q8_0", "Q8_0"))
    assert upper.stdout == lower.stdout != run("plan", tiny_folder(), "--shards", 1).stdout


@posix_only
def test_bye_leaves_a_chat(start, terminal):
    ours, theirs = terminal
    process = start("chat", tiny_folder(), stdin=theirs, stderr=theirs)
    read_until(ours, b"> ")
    os.write(ours, b"/bye\r")
    assert (process.communicate(timeout=120)[0], process.returncode) == (b"", 0)
