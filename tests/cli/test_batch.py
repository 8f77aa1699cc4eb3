"""`generate --batch`."""

import json
import os
import re
import subprocess

import pytest

from einloom._cli import batch
from einloom._engine.generator import Generator
from einloom._terminal.text import harmless
from tests.cli.processes import WITH_ESCAPES, posix_only, read_until
from tests.support import ranks
from tests.support.chats import TOOLS
from tests.support.checkpoints import CONTEXT, VOCAB
from tests.support.commands import refusal, run
from tests.support.models import tiny_folder, tiny_model


def user(content):
    return {"role": "user", "content": content}


def system(content):
    return {"role": "system", "content": content}


def as_lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def run_batch(records, *flags):
    return run("generate", tiny_folder(), "--batch", "-", "--max-tokens", 6, *flags, stdin=as_lines(records))


def results_of(done):
    return [json.loads(line) for line in done.stdout.splitlines()]


def alone(prompt, max_tokens=6, **options):
    out = tiny_model().generate(prompt, max_tokens, **options)
    counts = {"prompt_tokens": len(out.prompt_tokens), "completion_tokens": len(out.tokens)}
    return {"text": out.text, "finish_reason": out.finish_reason, **counts}


def test_results_keep_the_order_of_prompts_that_end_in_another():
    lengths = [1 + (60 - number) % 17 for number in range(60)]
    records = [{"prompt": f"p{n}", "max_tokens": length, "seed": n} for n, length in enumerate(lengths)]
    done = run_batch(records, "--temperature", 1)
    expected = [alone([user(f"p{n}")], length, temperature=1, seed=n) for n, length in enumerate(lengths)]
    assert (done.exit_code, results_of(done)) == (0, expected)
    assert "prompt 60/60" in done.stderr and "Wrote 60 answers" in done.stderr and "cut short" in done.stderr


def test_the_flag_gives_a_system_message_to_records_that_have_none():
    records = ["a", {"messages": [user("b")]}, {"prompt": [system("own"), user("c")]}, {"prompt": "d", "system": "own"}]
    chats = [[system(text), user(question)] for text, question in zip(["flag", "flag", "own", "own"], "abcd")]
    assert results_of(run_batch(records, "--system", "flag")) == list(map(alone, chats))


def test_raw_applies_to_prompts_and_not_to_messages():
    assert results_of(run_batch(["a", {"messages": [user("b")]}], "--raw")) == [alone("a"), alone([user("b")])]


def test_an_id_and_unknown_keys_are_copied_and_cannot_replace_a_result():
    done = run_batch([{"ID": 0, "prompt": "a", "text": "mine", "Max_token": None}])
    assert results_of(done) == [{"id": 0, "extra": {"text": "mine", "Max_token": None}, **alone([user("a")])}]
    assert '"text", "Max_token"' in done.stderr


def test_a_record_s_schema_replaces_the_flag_s_regex():
    done = run_batch(["a", {"prompt": "a", "schema": {"const": 12}}], "--regex", "yes")
    assert [result["text"] for result in results_of(done)] == ["yes", "12"]


def test_logprobs_have_the_bits_that_they_have_alone():
    out = tiny_model().generate([user("a")], 6, logprobs=2)
    result = results_of(run_batch(["b", {"prompt": "a", "logprobs": 2}]))[1]
    assert (result["tokens"], result["logprobs"]) == (out.tokens, out.logprobs.tolist())
    assert result["top_logprobs"] == json.loads(json.dumps(out.top_logprobs))


def test_reasoning_and_tool_calls_are_given_apart():
    thinking = {"prompt": "a", "regex": "<think>hm</think>yes", "max_tokens": 40}
    calling = {"prompt": "a", "tools": TOOLS, "tool_choice": "required", "max_tokens": 200}
    thought, called = results_of(run_batch([thinking, calling]))
    assert (thought["reasoning"], thought["content"]) == ("hm", "yes")
    assert called["tool_calls"][0] == {"name": "almanac", "arguments": {}}


CLEAN = [{"prompt": "é\u2028a", "max_tokens": 3}, {"messages": [user("b")]}]
FROM_A_TABLE = [
    {"prompt": "é\u2028a", "messages": [], "max_tokens": 3.0, "stop": "", "system": ""},
    {"prompt": "", "messages": [user("b")], "max_tokens": None, "stop": None, "system": None},
]
IN_CAPITALS = [{"Prompt": "é\u2028a", "MAX_TOKENS ": 3}, {"Messages": [{"Role": "User", "Content": "b"}]}]


@pytest.mark.parametrize(
    "content",
    [
        as_lines(CLEAN).replace("\n", "\r\n").encode("utf-16"),
        ("\n" + as_lines(CLEAN).replace("\n", "\n \n")).rstrip().encode(),
        b"".join(as_lines([record]).encode("utf-8-sig") for record in CLEAN),
        ("\n" + json.dumps(CLEAN, indent=2)).encode("utf-8-sig"),
        as_lines(IN_CAPITALS).encode(),
        as_lines(FROM_A_TABLE).encode(),
    ],
    ids=["windows", "blank lines", "joined", "array", "capitals", "table"],
)
def test_a_file_as_people_save_it(content, tmp_path):
    (tmp_path / "prompts.jsonl").write_bytes(content)
    done = run("generate", tiny_folder(), "--batch", tmp_path / "prompts.jsonl", "--max-tokens", 6)
    assert results_of(done) == [alone([user("é\u2028a")], 3), alone([user("b")])]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b"plain words", "not valid JSON"),
        (b'"caf\xe9"', "not UTF-8"),
        (b"[1]", "a JSON string or object"),
        (b'{"question": "a"}', 'needs a "prompt".*question'),
        (b'{"messages": []}', 'needs a "prompt"'),
        (b'{"prompt": 5}', '"prompt" must be a string'),
        (b'{"prompt": "a", "Prompt": "b"}', "letter case"),
        (b'{"prompt": "a", "messages": [{"role": "user", "content": "b"}]}', "both"),
        (b'{"system": "a", "messages": [{"role": "system", "content": "b"}]}', "both"),
        (b'{"prompt": "a", "regex": "a", "schema": {}}', "both"),
        (b'{"prompt": "a", "template_args": {"a": 1}, "chat_template_kwargs": {"a": 2}}', "both"),
        (b'{"messages": [{"role": "user"}]}', 'message 1 needs a "content"'),
        (b'{"prompt": "a", "max_tokens": 2.5}', "max_tokens must be"),
        (b'{"prompt": "a", "ignore_eos": "false"}', "ignore_eos must be"),
        (b'{"prompt": "a", "tools": {}}', "tools must be a list"),
    ],
)
def test_a_malformed_file_is_refused_before_the_model_loads(line, cause, tmp_path):
    (tmp_path / "prompts.jsonl").write_bytes(b'"fine"\n\n' + line)
    message = refusal("generate", tmp_path, "--batch", tmp_path / "prompts.jsonl")
    assert re.search(f"prompts.jsonl:3: .*{cause}", message)


def test_an_error_in_an_array_names_its_line(tmp_path):
    (tmp_path / "prompts.json").write_text('\n[\n"a",\n5\n]')
    assert "prompts.json:4: " in refusal("generate", tmp_path, "--batch", tmp_path / "prompts.json")


def test_a_missing_file_and_a_prompt_beside_one_are_refused(tmp_path):
    assert "cannot read" in refusal("generate", tmp_path, "--batch", tmp_path / "absent.jsonl")
    assert "not both" in refusal("generate", tmp_path, "hello", "--batch", "-")


def test_an_empty_file_has_no_results():
    done = run_batch([])
    assert (done.exit_code, done.stdout) == (0, "")


def test_a_record_that_fails_fails_alone():
    impossible = {"prompt": "a", "logit_bias": dict.fromkeys(range(VOCAB), -1e39)}
    done = run_batch([{"id": "long", "prompt": "x" * CONTEXT}, "a", {"prompt": "a", "regex": "("}, impossible, "b"])
    long, first, bad_regex, midway, last = results_of(done)
    assert (first, last) == (alone([user("a")]), alone([user("b")]))
    assert list(long) == ["id", "error"] and re.match("stdin:1: .*context length", long["error"])
    assert bad_regex["error"].startswith("stdin:3: the regex") and "rule out every token" in midway["error"]
    assert done.exit_code == 2 and "3 of 5 prompts failed" in done.stderr


@pytest.mark.parametrize("quick", ["a", {"prompt": "a", "regex": "("}], ids=["answers", "failures"])
def test_results_do_not_pile_up_behind_a_slow_one(quick, monkeypatch):
    begun, begun_at_print, begin = [], [], Generator.begin
    monkeypatch.setattr(Generator, "begin", lambda *arguments: begun.append(1) or begin(*arguments))
    monkeypatch.setattr(batch, "print_json", lambda _: begun_at_print.append(len(begun)))
    monkeypatch.setattr(batch, "_MOST_WAITING", 5)
    run_batch([{"prompt": "a", "max_tokens": 30, "ignore_eos": True}, *[quick] * 150], "--raw", "--max-tokens", 1)
    ahead = [count - printed for printed, count in enumerate(begun_at_print)]
    assert len(ahead) == 151 and max(ahead) < 60


def test_control_characters_are_escaped_and_nothing_is_lost():
    name = "\x1b\x7f\x9b\u2028\ud800"
    done = run("generate", tiny_folder(), "--batch", "-", stdin=json.dumps({"id": name, "prompt": "", "regex": "\x9b"}))
    assert done.stdout.rstrip("\n").isprintable()
    assert [(result["id"], result["text"]) for result in results_of(done)] == [(name, "\x9b")]


@posix_only
def test_a_pipe_gets_the_results_and_the_terminal_a_bar(start, reciter, terminal):
    ours, theirs = terminal
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    process = start("generate", reciter, "--raw", "--batch", "-", stdin=subprocess.PIPE, stderr=theirs, env=environment)
    lines = process.communicate(b'"Q"\n"Q"\n')[0].splitlines()
    drawn = read_until(ours, b"Wrote").decode()
    screen = harmless(drawn)
    assert [json.loads(line)["text"] for line in lines] == [WITH_ESCAPES] * 2
    assert "prompt 0/2" in screen and "prompt 2/2" in screen and "text" not in screen
    assert "\r\x1b[2K" * 2 in drawn, "the bar should be erased for whatever the pipe's reader prints"


@posix_only
def test_results_on_the_terminal_of_the_bar_are_whole_lines(start, reciter, terminal, tmp_path):
    ours, theirs = terminal
    (tmp_path / "prompts.jsonl").write_text(as_lines(["Q", {"id": "[bold] :smile: " * 20, "prompt": ":"}]))
    streams = {"stdout": theirs, "stderr": theirs, "env": os.environ | {"PYTHONUTF8": "1"}}
    start("generate", reciter, "--raw", "--batch", tmp_path / "prompts.jsonl", **streams)
    rows = read_until(ours, b"Wrote").decode().split("\r\n")
    after_erasing = [row.rpartition("\x1b[2K")[2] for row in rows]
    first, second = (json.loads(row) for row in after_erasing if 'finish_reason":' in row)
    assert (first["text"], second["text"], second["id"]) == (WITH_ESCAPES, "xy" * 128, "[bold] :smile: " * 20)


@pytest.mark.parametrize(
    ("flags", "stdin", "status"),
    [([], "one\ntwo\n", 0), (["--batch", "-"], as_lines(["a", "x" * CONTEXT, {"prompt": "b", "max_tokens": 2}]), 2)],
    ids=["a prompt", "a batch"],
)
def test_ranks_share_what_the_first_reads(flags, stdin, status):
    arguments = "generate", tiny_folder(), *flags, "--regex", "[a-z]+", "--max-tokens", 6
    done = ranks.launch(*[ranks.command(*arguments, "--shards", 2)] * 2, stdin=stdin)
    assert (done.returncode, done.stdout) == (status, run(*arguments, stdin=stdin).stdout)
