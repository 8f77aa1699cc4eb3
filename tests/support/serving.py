"""Servers on loopback: the command in a process of its own, or the same server in a thread of the test's."""

import json
import re
import socket
import subprocess
import threading
import time
from contextlib import contextmanager
from typing import NamedTuple

import anthropic
import httpx2
import openai
from prometheus_client.parser import text_string_to_metric_families

from einloom._distributed.process_group import OneProcess
from einloom._engine.runner import StepRunner
from einloom._engine.sampling import Sampler
from einloom._server import listening, sockets
from einloom._server.catalogue import Catalogue
from einloom._server.guard import AccessRules
from tests.support.ranks import command
from tests.support.tokenizers import EOS

PATIENCE = 120  # seconds, after which a test has hung


class Site:
    """The official clients check every answer against their own types."""

    def __init__(self, url, key="unused"):
        self.url, self.port = url, int(url.rpartition(":")[2])
        self.http = httpx2.Client(base_url=url, timeout=PATIENCE, trust_env=False, verify=False)
        shared = {"api_key": key, "max_retries": 0, "http_client": self.http}
        self.openai = openai.OpenAI(base_url=f"{url}/v1", _strict_response_validation=True, **shared)
        self.anthropic = anthropic.Anthropic(base_url=url, _strict_response_validation=True, **shared)
        # For where OpenAI's own answers do not fit its types, as with base64 or a completion that has not finished.
        self.lenient_openai = openai.OpenAI(base_url=f"{url}/v1", **shared)

    def post(self, route, headers=None, **body):
        return self.http.post(f"/v1/{route}", content=json.dumps(body), headers=headers)

    def refusal(self, route, status=400, **body):
        response = self.post(route, **body)
        assert response.status_code == status, response.text
        return response.json()["error"]

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples if sample.name == f"einloom_{name}"]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def submitted(self):
        """How many requests a server in this process has handed to its models, and not yet finished."""
        return sum(ticket.meter.order is not None for ticket in list(self.server.dispatcher._tickets.values()))

    def connect(self, receive_buffer=None):
        connection = socket.socket()
        if receive_buffer:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
        connection.settimeout(PATIENCE)
        connection.connect(("127.0.0.1", self.port))
        return connection

    def send_raw(self, route, receive_buffer=None, **body):
        """A connection that has sent its request, and reads nothing by itself."""
        connection, content = self.connect(receive_buffer), json.dumps(body).encode()
        head = f"POST /v1/{route} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nContent-Length: {len(content)}"
        connection.sendall(head.encode() + b"\r\n\r\n" + content)
        return connection


def read_all(connection):
    with connection, connection.makefile("rb") as incoming:
        return incoming.read().decode()


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


@contextmanager
def serving(models, defaults=None, queue=256, grace=PATIENCE, host="127.0.0.1", is_loopback=True, **rules):
    """`models` are by name. Whatever `host` says, it listens on loopback."""
    catalogue = Catalogue(list(models.items()), defaults or {})
    server = listening.HttpServer(catalogue, OneProcess(1), AccessRules(host, is_loopback, **rules), queue, grace)
    ready, failures = threading.Event(), []

    def serve():
        try:
            server.serve_until_signalled(bound, ready.set)
        except Exception as error:
            failures.append(error)
            ready.set()

    with sockets.bind("127.0.0.1", 0) as bound:
        site, thread = Site(sockets.url_of(bound), rules.get("key") or "unused"), threading.Thread(target=serve)
        site.server, site.failures = server, failures
        thread.start()
        try:
            assert ready.wait(PATIENCE) and not failures
            yield site
        finally:
            site.http.close()
            server.should_exit = True
            thread.join(PATIENCE)
            assert not thread.is_alive()


class Started(NamedTuple):
    site: Site
    process: subprocess.Popen
    notes: str  # on stderr, until it was ready


@contextmanager
def serve_command(*arguments, launcher=(), program=(), **options):
    """`einloom serve`, on any free port."""
    argv = [*launcher, *map(str, [*(program or command()), "serve", *arguments, "--port", 0])]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(argv, text=True, **pipes, **options) as process:
        try:
            notes = ""
            while not (found := re.search(r" at http://\S+:([0-9]+)\n", notes)):
                line = process.stderr.readline()
                assert line, notes
                notes += line
            site = Site(f"http://127.0.0.1:{found[1]}")
            with site.http:
                yield Started(site, process, notes)
        finally:
            process.terminate()
            try:
                process.wait(PATIENCE)
            finally:
                process.kill()


def script_answers(monkeypatch, model, text, eos=EOS):
    """Every answer is this text, as far as its grammar allows, and is the model's own from there."""
    tokens, pick = [*model.tokenizer.encode(text, add_special_tokens=False), eos], Sampler.pick

    def scripted(sampler, prediction, row):
        rest = vars(sampler).setdefault("script", list(tokens))
        if rest and (not sampler.constraint or sampler.constraint.allowed_prefix(rest[:1])):
            return rest.pop(0)
        rest.clear()
        return pick(sampler, prediction, row)

    monkeypatch.setattr(Sampler, "pick", scripted)


class Gate:
    """Holds each step of every engine until it is let through."""

    def __init__(self, monkeypatch):
        self._permits, self._is_open, self.waiting, self.steps = threading.Semaphore(0), False, False, []
        run = StepRunner.run

        def gated(runner, chunks, *rest):
            self.waiting = True
            assert self._is_open or self._permits.acquire(timeout=PATIENCE)
            self.waiting = False
            self.steps.append([chunk.sequence for chunk in chunks])
            return run(runner, chunks, *rest)

        monkeypatch.setattr(StepRunner, "run", gated)

    def let_through(self, steps):
        wanted = len(self.steps) + steps
        self._permits.release(steps)
        eventually(lambda: len(self.steps) == wanted)

    def open(self):
        self._is_open = True
        self._permits.release()
