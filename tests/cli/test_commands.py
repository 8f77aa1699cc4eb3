"""The commands, run in this process."""

import io
import os

import pytest

from einloom._backends.cpu.device import CPU
from einloom._backends.cpu.runtime import program
from einloom._backends.registry import describe_devices
from einloom._engine.generator import Generator
from tests.support.checkpoints import CONTEXT, write_checkpoint
from tests.support.commands import run
from tests.support.models import tiny_folder, tiny_model


def user(content):
    return {"role": "user", "content": content}


def test_generate_applies_the_chat_template_and_keeps_stdout_for_the_answer():
    done = run("generate", tiny_folder(), "hello", "--max-tokens", 12)
    expected = tiny_model().generate([user("hello")], max_tokens=12).text
    assert (done.exit_code, done.stdout_bytes.decode()) == (0, expected + "\n")
    assert "cut at 12 tokens; raise --max-tokens" in done.stderr and "tokens/s" in done.stderr


def test_generate_raw_with_sampling():
    sampling = ["--temperature", 1.5, "--top-k", 30, "--top-p", 0.9, "--seed", 4]
    done = run("generate", tiny_folder(), "hello", "--raw", "--max-tokens", 12, *sampling)
    expected = tiny_model().generate("hello", max_tokens=12, temperature=1.5, top_k=30, top_p=0.9, seed=4).text
    assert done.stdout_bytes.decode() == expected + "\n"


@pytest.mark.parametrize(("arguments", "encoding"), [([], "utf-8"), (["-"], "utf-16")])
def test_generate_reads_all_of_stdin_but_its_last_line_end(arguments, encoding):
    done = run("generate", tiny_folder(), *arguments, "--max-tokens", 12, stdin="oné\r\ntwo\r\n\r\n".encode(encoding))
    assert done.stdout_bytes.decode() == tiny_model().generate([user("oné\ntwo\n")], 12).text + "\n"


def test_a_given_prompt_leaves_stdin_unread():
    stdin = io.BytesIO(b"for the next command")
    assert run("generate", tiny_folder(), "", "--max-tokens", 1, stdin=stdin).exit_code == 0 and stdin.tell() == 0


@pytest.mark.parametrize(("stdin", "cause"), [(b"\n", "stdin is empty"), (b"a\ncaf\xe9", "stdin:2: this is not UTF-8")])
def test_generate_refuses_stdin_that_holds_no_prompt(stdin, cause):
    done = run("generate", "no-such-model", stdin=stdin)
    assert done.exit_code == 2 and cause in done.stderr


def test_the_engine_s_flags(tmp_path):
    (tmp_path / "plain.jinja").write_text("{{ messages[0].content }}")
    wanted = tiny_model().generate("hello", 32 - len(tiny_model().encode_prompt("hello"))).text + "\n"
    for flags in (["--context", 32, "--draft", "OFF"], ["--cache-size", "32 KiB", "--draft", tiny_folder()]):
        done = run("generate", tiny_folder(), "hello", "--chat-template", tmp_path / "plain.jinja", *flags)
        assert done.stdout_bytes.decode() == wanted and "context is full" in done.stderr
    for flag, value, cause in (("--cache-size", "lots", "such as 500MB"), ("--chat-template", "absent", "cannot read")):
        done = run("chat", tiny_folder(), flag, value)
        assert done.exit_code == 2 and cause in done.stderr


def test_generate_says_when_the_context_cut_the_answer():
    assert "context is full" in run("generate", tiny_folder(), "x" * (CONTEXT - 1), "--raw").stderr


def test_a_model_without_a_template_continues_text_and_cannot_chat(tmp_path):
    write_checkpoint(tmp_path, template=None)
    done = run("generate", tmp_path, "hello", "--max-tokens", 5)
    assert done.stdout_bytes.decode() == tiny_model().generate("hello", max_tokens=5).text + "\n"
    assert "no chat template" in done.stderr
    for done in (run("chat", tmp_path, stdin="hello\n"), run("generate", tmp_path, "hello", "--system", "Be brief.")):
        assert done.exit_code == 2 and "no chat template" in done.stderr


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_chat_answers_each_line_of_a_file_saved_on_windows(encoding):
    first = tiny_model().generate([user("one")], max_tokens=6).text
    second = tiny_model().generate([user("one"), {"role": "assistant", "content": first}, user("two")], 6).text
    done = run("chat", tiny_folder(), "--max-tokens", 6, stdin="one\r\n\r\ntwo".encode(encoding))
    assert (done.exit_code, done.stdout_bytes.decode()) == (0, f"{first}\n{second}\n")


def test_piped_chat_clears_at_one_command_and_keeps_the_system_message(monkeypatch):
    asked, begin = [], Generator.begin
    monkeypatch.setattr(
        Generator, "begin", lambda self, chat, *a, **k: asked.append(chat) or begin(self, chat, *a, **k)
    )
    lines = ["one", "/clear ", "//clear", "/help", "//help", "/usr/bin", "///clear"]
    done = run("chat", tiny_folder(), "--max-tokens", 0, "--system", "Be brief.", stdin="\n".join(lines))
    turns = [message["content"] for message in asked[-1] if message["role"] != "assistant"]
    assert (done.exit_code, turns) == (0, ["Be brief.", "/clear", "/help", "//help", "/usr/bin", "//clear"])
    assert asked[-1][0]["role"] == "system" and done.stdout == "\n" * 6


def test_chat_stops_at_piped_input_that_is_not_utf8():
    done = run("chat", tiny_folder(), stdin=b"caf\xe9\n")
    assert done.exit_code == 2 and "UTF-8" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["x" * CONTEXT], "context length"),
        (["", "--raw"], "empty"),
        (["a", "--temperature", "-1"], "temperature must be"),
        (["a", "--quantize", "q5"], "quantize must be q8_0, q4_0, q4_k_m, q5_k_m or q6_k"),
        (["a", "--precision", "int4"], "precision must be"),
        (["a", "--device", "tpu"], "there is no device 'tpu'"),
        (["a", "--adapter", "folder"], "no adapter folder"),
        (["a", "--adapter", "lora.gguf"], "adapters in GGUF are not read"),
    ],
)
def test_an_error_is_one_line_on_stderr(arguments, message):
    done = run("generate", tiny_folder(), *arguments)
    assert (done.exit_code, done.stdout, done.stderr.count("\n")) == (2, "", 1) and message in done.stderr


def test_debug_shows_the_traceback_before_or_after_the_command(tmp_path):
    for arguments in (["--debug", "generate", tmp_path, "a"], ["generate", tmp_path, "a", "--debug"]):
        done = run(*arguments)
        assert done.exit_code == 2 and "Traceback" in done.stderr and "config.json" in done.stderr


def test_threads_reaches_every_program_of_a_command_and_no_other(monkeypatch):
    counts, pool_of = [], program.pool_of
    monkeypatch.setattr(program, "pool_of", lambda threads: counts.append(threads) or pool_of(threads))
    monkeypatch.setenv("EINLOOM_THREADS", "1")
    assert run("generate", tiny_folder(), "a", "--max-tokens", 2, "--threads", 3).exit_code == 0
    assert set(counts) == {3}
    assert (CPU.threads, os.environ["EINLOOM_THREADS"]) == (1, "1")


@pytest.mark.parametrize("count", [0, 1025])
def test_a_thread_count_out_of_range_is_refused(count):
    done = run("generate", tiny_folder(), "a", "--threads", count)
    assert done.exit_code == 2 and "threads" in done.stderr and str(count) in done.stderr


def test_info_prints_every_fact():
    lines, facts = run("info").stdout.splitlines(), describe_devices()
    assert len(lines) == len(facts) > len(CPU.describe()) > 0
    assert all(line.startswith(label) and line.endswith(value) for line, (label, value) in zip(lines, facts.items()))
