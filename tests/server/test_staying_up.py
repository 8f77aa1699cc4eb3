import gc
import random
import signal
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import anthropic
import numpy as np
import openai
import pytest

import einloom as el
from einloom._engine.runner import StepRunner
from tests.support.checkpoints import random_weights, write_checkpoint
from tests.support.engines import fresh
from tests.support.served import ASK
from tests.support.serving import PATIENCE, Gate, eventually, read_all, serving

LONG = {"prompt": "The tide", "max_tokens": 1000, "ignore_eos": True}
SHORT = {"prompt": "The tide", "max_tokens": 5, "ignore_eos": True}


@pytest.fixture
def gate(monkeypatch):
    gate = Gate(monkeypatch)
    yield gate
    gate.open()


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_costs_nothing_from_the_next_step(site, gate, stream):
    left = site.metric("requests_total", status="499")
    with site.send_raw("completions", **LONG, n=3, stream=stream):
        gate.let_through(3)
        eventually(lambda: gate.waiting)
        assert site.metric("cache_held_tokens") > 0
        assert 0 < site.metric("cache_usage_ratio") < 1
    eventually(lambda: site.metric("requests_total", status="499") == left + 1)
    gate.open()
    eventually(lambda: site.metric("cache_held_tokens") == 0)
    assert len(gate.steps) == 4 and site.metric("requests_running") == 0


def test_a_client_that_leaves_halfway_through_its_body(site):
    left = site.metric("requests_total", status="499")
    with site.connect() as connection:
        connection.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99\r\n\r\n{")
    eventually(lambda: site.metric("requests_total", status="499") == left + 1)


def test_a_body_that_never_comes(site, monkeypatch):
    monkeypatch.setattr("einloom._server.endpoint.MOST_BODY_SECONDS", 0.01)
    with site.connect() as connection:
        connection.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99\r\n\r\n{")
        assert b" 408 " in connection.recv(100)


def test_a_client_that_does_not_read_holds_up_nobody_and_loses_nothing(model):
    with serving({"tiny": model}, queue=1) as site:
        connection = site.send_raw("completions", 1024, **LONG, n=8, stream=True, logprobs=20)
        eventually(lambda: site.metric("generated_tokens_total") == 8000)
        assert site.metric("requests_total") == 0  # it is still being sent
        assert site.post("completions", **SHORT).status_code == 200
        assert read_all(connection).count('"finish_reason":"length"') == 8


def test_a_full_queue_refuses_at_once_and_then_recovers(model, gate):
    with serving({"tiny": model}, queue=2) as site:
        connections = [site.send_raw("completions", **SHORT) for _ in range(2)]
        eventually(lambda: site.metric("requests_waiting") == 2)
        response = site.post("completions", **SHORT)
        assert (response.status_code, response.headers["retry-after"]) == (429, "1")
        assert response.json()["error"]["type"] == "rate_limit_error" and site.http.get("/health").status_code == 200
        gate.open()
        assert all(read_all(connection).startswith("HTTP/1.1 200") for connection in connections)
        assert site.post("completions", **SHORT).status_code == 200


def test_one_request_with_many_prompts_leaves_room_for_others(site, gate):
    with site.send_raw("completions", **LONG | {"prompt": ["a"] * 200}):
        eventually(lambda: gate.waiting)
        with site.send_raw("completions", **SHORT):
            eventually(lambda: site.submitted() == 2)
            gate.let_through(2)
    assert list(map(len, gate.steps[:2])) == [33, 34]


@pytest.mark.parametrize("asked", [{"prompt": [str(number) * 300 for number in range(9)]}, {"n": 32}])
def test_requests_that_fill_the_cache_give_way_to_another(model, gate, asked):
    small = el.models.load(model._checkpoint.folder, cache_size=50 * model._stepper.page_bytes, speculate=False)
    large = {"temperature": 1, "seed": 0, "max_tokens": 60, "ignore_eos": True, "prompt": ["a"]} | asked
    with serving({"tiny": small}) as site, ThreadPoolExecutor() as pool:
        first = pool.submit(site.post, "completions", **large)
        gate.let_through(20)
        late = pool.submit(site.post, "completions", **SHORT | {"prompt": "b" * 200})
        eventually(lambda: site.submitted() == 2)
        gate.let_through(12)
        assert late.result(PATIENCE).is_success
        gate.open()
        texts = [choice["text"] for choice in first.result().json()["choices"]][:: asked.get("n", 1)]
    assert texts == [each.text for each in model.generate(large["prompt"], 60, 1.0, seed=0, ignore_eos=True)]


def test_a_body_that_is_still_arriving_has_a_place_in_the_queue(model):
    with serving({"tiny": model}, queue=1) as site, site.connect() as connection:
        connection.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 99\r\n\r\n{")
        eventually(lambda: site.metric("requests_waiting") == 1)
        site.refusal("completions", 429, **SHORT)


def test_a_refused_body_is_freed_without_a_collection(site):
    gc.disable()
    tracemalloc.start()
    try:
        for _ in range(5):
            site.refusal("chat/completions", messages=[{"role": "user", "content": "a" * 4_000_000}])
        held = sum(trace.size for trace in tracemalloc.take_snapshot().traces if "einloom" in str(trace.traceback))
    finally:
        tracemalloc.stop()
        gc.enable()
    assert held < 4 * 4_000_000


def test_a_silent_stream_shows_that_it_is_alive(site, gate, monkeypatch):
    monkeypatch.setattr("einloom._server.endpoint._SILENT_SECONDS", 0.01)
    with site.send_raw("completions", **SHORT, stream=True) as connection, connection.makefile("rb") as lines:
        assert b": keep-alive\n" in lines
        gate.open()
        assert b"data: [DONE]\n" in lines


def test_logits_that_are_not_finite_fail_their_request_alone(tmp_path):
    weights = random_weights()
    weights["model.embed_tokens.weight"][9] = np.nan
    with serving({"broken": el.models.load(write_checkpoint(tmp_path, weights))}) as site:
        assert "not finite" in site.refusal("completions", 500, prompt=[[5], [9]])["message"]
        assert site.post("completions", prompt=[5], max_tokens=1).status_code == 200
        assert site.http.get("/health").status_code == 200 and site.metric("cache_held_tokens") == 0


def fail_steps(monkeypatch, times):
    run, failures = StepRunner.run, iter(range(times))

    def failing(*arguments):
        if next(failures, None) is not None:
            raise RuntimeError("about the tide".upper())
        return run(*arguments)

    monkeypatch.setattr(StepRunner, "run", failing)


STREAMS = {
    "chat": lambda site: site.openai.chat.completions.create(model="tiny", messages=ASK, stream=True),
    "responses": lambda site: site.openai.responses.create(model="tiny", input="Tide?", stream=True),
    "messages": lambda site: site.anthropic.messages.create(model="tiny", messages=ASK, max_tokens=9, stream=True),
}


@pytest.mark.parametrize("route", STREAMS)
def test_a_step_that_fails_once_costs_only_its_requests(model, monkeypatch, capsys, route):
    with serving({"tiny": fresh(model)}) as site:
        fail_steps(monkeypatch, 1)
        with pytest.raises((openai.APIError, anthropic.APIError), match="failed with RuntimeError"):
            list(STREAMS[route](site))
        assert site.http.get("/health").status_code == site.post("completions", **SHORT).status_code == 200
    log = capsys.readouterr().err
    assert "RuntimeError" in log and "TIDE" not in log  # a message may quote a prompt


def test_when_the_engine_dies_health_says_so_and_no_request_hangs(model, monkeypatch):
    with serving({"tiny": fresh(model)}) as site:
        fail_steps(monkeypatch, 10**6)
        for _ in range(2):
            assert "restart the server" in site.refusal("completions", 503, **SHORT)["message"]
        health = site.http.get("/health")
        assert health.status_code == 503 and "RuntimeError" in health.json()["error"]["message"]
    assert "had stopped" in str(site.failures[0])


@pytest.mark.parametrize(("grace", "signals"), [(0, 1), (1000, 2)])
def test_past_its_grace_or_at_a_second_signal_the_server_ends_its_answers(model, gate, grace, signals):
    with serving({"tiny": model}, grace=grace) as site:
        whole, stream = (site.send_raw("completions", **LONG, stream=stream) for stream in (False, True))
        eventually(lambda: site.submitted() == 2)
        for _ in range(signals):
            site.server.handle_exit(signal.SIGTERM, None)
        assert read_all(whole).startswith("HTTP/1.1 503") and "shutting down" in read_all(stream)
        gate.open()
    assert not site.failures


def test_a_client_that_does_not_read_cannot_keep_the_server_from_ending(model, monkeypatch):
    monkeypatch.setattr("einloom._server.listening._LAST_WORDS_SECONDS", 0.01)
    with serving({"tiny": model}, grace=0) as site:
        connection = site.send_raw("completions", 1024, **LONG, n=8, stream=True, logprobs=20)
        eventually(lambda: site.metric("generated_tokens_total") == 8000)
    with connection:
        assert not site.failures


def test_crowds_that_come_and_go_get_the_bits_that_each_has_alone(model):
    small = el.models.load(model._checkpoint.folder, cache_size=24 * model._stepper.page_bytes)

    def client(seed):
        chance = random.Random(seed)
        prompt = "The tide is high. " * chance.randrange(8) + str(seed)
        options = {"max_tokens": chance.randrange(1, 90), "temperature": chance.choice([0, 1]), "seed": seed}
        if seed % 3 == 0:
            with site.send_raw("completions", prompt=prompt, stream=True, **options) as connection:
                return connection.recv(1) == b"H"
        (choice,) = site.post("completions", prompt=prompt, logprobs=0, **options).json()["choices"]
        wanted = model.generate(prompt, logprobs=0, **options)
        return (choice["text"], choice["logprobs"]["token_logprobs"]) == (wanted.text, wanted.logprobs.tolist())

    with serving({"tiny": small}) as site, ThreadPoolExecutor(24) as pool:
        assert all(pool.map(client, range(72)))
        eventually(lambda: site.metric("cache_held_tokens") == 0)


def test_metrics_count_tokens_hits_and_drafts(model, says):
    says("ebb and flow, " * 8)
    with serving({"tiny": fresh(model)}) as site:
        usages = [site.post("completions", prompt="a" * 40, max_tokens=200).json()["usage"] for _ in range(2)]
        site.refusal("completions", prompt="")
        assert site.metric("prompt_tokens_total", model="tiny") == 80 and site.metric("cached_tokens_total") == 32
        assert site.metric("generated_tokens_total") == sum(usage["completion_tokens"] for usage in usages)
        assert site.metric("time_to_first_token_seconds_count") == site.metric("tokens_per_second_count") == 2
        assert 100 < site.metric("accepted_draft_tokens_total") < site.metric("draft_tokens_total")
        assert site.metric("cache_idle_tokens") == (40 + 112) // 16 * 16 < site.metric("cache_capacity_tokens")
        assert [site.metric("requests_total", route="/v1/completions", status=s) for s in ("200", "400")] == [2, 1]
