import contextlib
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx2
import pytest

import einloom as el
from einloom._server import listening, sockets
from tests.support.adapters import write_lora
from tests.support.checkpoints import MINILM, write_checkpoint
from tests.support.commands import refusal, run
from tests.support.models import tiny_folder, tiny_model
from tests.support.ranks import MPIEXEC
from tests.support.served import ASK, PORT, TOOLS
from tests.support.serving import PATIENCE, eventually, read_all, serve_command

LONG = {"prompt": "A secret tide", "max_tokens": 1000, "ignore_eos": True}


def text_of(response):
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]["text"]


def test_the_flags_set_names_limits_and_defaults(tmp_path):
    adapter, template = write_lora(tmp_path / "adapter"), tmp_path / "chat.jinja"
    template.write_text("{{ messages[0].content }}!")
    el.models.load(MINILM)  # or the server's notes would start with its download
    flags = ["--alias", "tiny", "--lora", f"tuned={adapter}", "--context", 64, "--cache-size", "1MB", "--draft", "off"]
    flags += ["--chat-template", template, "--temperature", 0.5, "--seed", 3, "--max-tokens", 7]
    with serve_command(tiny_folder(), MINILM, *flags, env=os.environ | {"EINLOOM_API_KEY": "unused"}) as (
        site,
        process,
        notes,
    ):
        assert notes == f"Serving tiny, {MINILM}, tuned at {site.url}\n"
        assert [(each.id, each.context_length) for each in site.openai.models.list()] == [
            ("tiny", 64),
            (MINILM, 256),
            ("tuned", 64),
        ]
        for name, model in (("tiny", tiny_model()), ("tuned", tiny_model().with_adapter(adapter))):
            got = site.openai.chat.completions.create(model=name, messages=ASK, logprobs=True).choices[0]
            wanted = model.generate("Tide?!", 7, 0.5, seed=3, logprobs=0)
            assert [entry.logprob for entry in got.logprobs.content] == wanted.logprobs.tolist()
        assert site.metric("cache_capacity_tokens") == 10**6 // tiny_model()._stepper.page_bytes * 16
        site.refusal("completions", 401, prompt="a")
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=PATIENCE) == ("", "") and process.returncode == 130


@pytest.mark.parametrize("launcher", [(), (MPIEXEC, "-n", "2")], ids=["alone", "mpi"])
def test_sigterm_lets_running_answers_finish_and_no_prompt_is_logged(launcher):
    with serve_command(tiny_folder(), "--shards", 2, launcher=launcher) as (site, process, _):
        site.refusal("completions", **LONG | {"prompt": [LONG["prompt"], 5]})
        connections = [site.send_raw("completions", **LONG, n=2, stream=stream) for stream in (False, True)]
        eventually(lambda: site.metric("requests_running") == 2)
        process.terminate()
        assert [read_all(connection).count('"finish_reason":"length"') for connection in connections] == [2, 2]
        assert process.communicate(timeout=PATIENCE) == ("", "") and process.returncode == 0


@pytest.mark.slow
def test_under_mpi_the_first_rank_serves_and_the_others_follow(tmp_path):
    adapter = write_lora(tmp_path / "adapter")
    model = el.models.load(tiny_folder(), shards=2)
    arguments = tiny_folder(), MINILM, "--alias", "tiny", "--lora", f"tuned={adapter}", "--shards", 2
    with serve_command(*arguments, launcher=[MPIEXEC, "-n", "2"]) as (site, process, _):

        def same_as_alone(seed):
            options = {"max_tokens": 30, "temperature": seed % 2, "seed": seed, "ignore_eos": True}
            name, own = ("tiny", model) if seed % 3 else ("tuned", tuned)
            got = text_of(site.post("completions", model=name, prompt=f"Tide {seed}", **options))
            return got == own.generate(f"Tide {seed}", **options).text

        tuned = model.with_adapter(adapter)
        with site.send_raw("completions", **LONG, stream=True) as leaving, ThreadPoolExecutor(6) as pool:
            leaving.recv(1)
            assert all(pool.map(same_as_alone, range(6)))
        assert site.post("chat/completions", messages=ASK, tools=TOOLS, tool_choice="required", max_tokens=9).is_success
        assert site.refusal(
            "completions", prompt="a", response_format={"type": "json_object", "schema": PORT | {"type": 5}}
        )
        assert len(site.lenient_openai.embeddings.create(model=MINILM, input="A loom.").data[0].embedding) == 384
        eventually(lambda: site.metric("cache_held_tokens") == 0)
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=PATIENCE)[1] == "" and process.returncode == 130


def second_rank(launcher):
    for environ in Path("/proc").glob("[0-9]*/environ"):
        with contextlib.suppress(OSError):
            variables, command = environ.read_bytes().split(b"\0"), (environ.parent / "cmdline").read_bytes()
            if {b"PMI_RANK=1", launcher.encode()} <= set(variables) and b"\0serve\0" in command:
                return int(environ.parent.name)
    raise AssertionError("there is no second rank")


@pytest.mark.slow
@pytest.mark.skipif(not Path("/proc/self/environ").exists(), reason="it finds the rank in /proc")
@pytest.mark.parametrize("fate", [signal.SIGSTOP, signal.SIGKILL])
def test_when_a_rank_dies_or_freezes_no_request_hangs(fate, tmp_path):
    started = serve_command(
        tiny_folder(), "--shards", 2, launcher=[MPIEXEC, "-n", "2"], env=os.environ | {"JOB": str(tmp_path)}
    )
    with started as (site, process, _):
        os.kill(second_rank(f"JOB={tmp_path}"), fate)
        if fate == signal.SIGKILL:  # the launcher then ends the others
            with pytest.raises(httpx2.TransportError):
                site.post("completions", **LONG)
        else:
            assert "a rank has not answered" in site.refusal("completions", 503, **LONG)["message"]
            assert site.http.get("/health").status_code == 503
            process.terminate()
        assert process.wait(PATIENCE) != 0


def test_beyond_loopback_without_a_key_it_warns(monkeypatch):
    monkeypatch.setattr(sockets, "is_loopback", lambda bound: False)
    monkeypatch.setattr(listening.HttpServer, "serve_until_signalled", lambda *arguments: None)
    with pytest.warns(UserWarning, match="anyone who can reach .* --api-key") as caught:
        assert run("serve", tiny_folder(), "--port", 0).exit_code == 0
        assert run("serve", tiny_folder(), "--port", 0, "--api-key", "sesame").exit_code == 0
    assert len(caught) == 1


def test_only_loopback_counts_as_loopback():
    for host, wanted in (("localhost", True), ("0.0.0.0", False)):
        with sockets.bind(host, 0) as bound:  # which does not listen
            assert sockets.is_loopback(bound) == wanted


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--alias", "a", "--alias", "b"], "2 aliases"),
        (["--alias", "a", "--lora", "a=x"], "2 models would be called a"),
        (["--lora", "x"], "NAME=DIR"),
        (["--cors", "example.org"], "not an origin"),
        (["--api-key", ""], "not empty"),
        (["--top-p", 2], "top_p must be"),
        (["another", "--adapter", "x"], "for a single model"),
    ],
)
def test_bad_flags_are_refused_before_a_model_loads(flags, cause):
    assert cause in refusal("serve", "no/such-model", "--port", 0, *flags)


def test_a_port_that_is_taken_is_refused_before_a_model_loads():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "in use" in refusal("serve", "no/such-model", "--port", taken.getsockname()[1])


def test_a_model_without_a_tokenizer_is_refused(tmp_path):
    assert "no tokenizer.json" in refusal("serve", write_checkpoint(tmp_path, tokenizer=None), "--port", 0)


def test_an_adapter_goes_to_the_model_that_it_names(tmp_path, monkeypatch):
    servers = []
    monkeypatch.setattr(listening.HttpServer, "serve_until_signalled", lambda server, *rest: servers.append(server))
    second = write_checkpoint(tmp_path / "second")
    adapter = write_lora(tmp_path / "adapter", base_model_name_or_path=str(second))
    run("serve", tiny_folder(), second, "--lora", f"tuned={adapter}", "--port", 0)
    first, second, tuned = servers[0].dispatcher._worker.lanes.values()
    assert tuned is second is not first
