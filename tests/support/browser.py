"""Chromium, and a scripted server on the loopback interface, for the tests of the chat page."""

import asyncio
import json
import queue
import shutil
import socket
import threading
import time
from contextlib import contextmanager
from urllib.parse import urlsplit

import pytest
import uvicorn
from playwright.sync_api import expect, sync_playwright
from starlette.applications import Starlette
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Mount, Route

from einloom._server.chat_page import page_routes

PATIENCE_SECONDS = 30

# Another name for the loopback interface. The browser trusts it as little as a machine on a local network.
PLAIN_HTTP_HOST = "einloom.test"

_CHROMIUM_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
    "--no-proxy-server",
    f"--host-resolver-rules=MAP {PLAIN_HTTP_HOST} 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@contextmanager
def chromium():
    """Keep this to one module: while it is open, Playwright's event loop stands in the way of `asyncio.run`."""
    executable = shutil.which("chromium")
    if executable is None:
        pytest.skip("needs chromium on the PATH")
    expect.set_options(timeout=PATIENCE_SECONDS * 1000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable, args=_CHROMIUM_FLAGS)
        yield browser
        browser.close()


@contextmanager
def watching(context, url):
    """Fails on a script's error, a breach of the page's policy, or a request to any server but that of `url`."""
    requested, faults = [], []

    def note_breach(message):
        if "Content Security Policy" in message.text or "Trusted" in message.text:
            faults.append(message.text)

    listeners = {
        "request": lambda request: requested.append(urlsplit(request.url).netloc),
        "weberror": lambda error: faults.append(error.error.stack),
        "console": note_breach,
    }
    for event, listener in listeners.items():
        context.on(event, listener)
    yield
    for event, listener in listeners.items():
        context.remove_listener(event, listener)
    assert faults == []
    assert set(requested) <= {urlsplit(url).netloc, f"{PLAIN_HTTP_HOST}:{urlsplit(url).port}"}


@contextmanager
def watched_page(browser, url, **options):
    """A blank tab in a fresh profile."""
    with browser.new_context(**options) as context, watching(context, url):
        yield context.new_page()


def open_chat(page, url):
    page.goto(url)
    expect(page.get_by_label("Model", exact=True)).to_be_enabled()


def message_box(page):
    return page.get_by_role("textbox", name="Message")


def button(scope, name):
    return scope.get_by_role("button", name=name, exact=True)


def last_answer(page):
    return page.locator(".answer").last


def send(page, text):
    message_box(page).fill(text)
    message_box(page).press("Enter")


def wait_for_answer(page):
    expect(last_answer(page)).to_have_attribute("aria-busy", "false")


def ask(page, text):
    send(page, text)
    wait_for_answer(page)


def model(name, task="generate", has_chat_template=True):
    return {"id": name, "task": task, "has_chat_template": has_chat_template, "context_length": 2048}


def error_body(message, code=None):
    return {"error": {"message": message, "type": "invalid_request_error", "param": None, "code": code}}


class Stream:
    """An answer whose events the test writes, before or while the page reads them."""

    def __init__(self):
        self._pieces = queue.SimpleQueue()
        self.closed = threading.Event()

    def raw(self, data):
        self._pieces.put(data)
        return self

    def event(self, body):
        return self.raw(f"data: {json.dumps(body)}\n\n")

    def write(self, text, field="content"):
        return self.event({"choices": [{"index": 0, "delta": {field: text}, "finish_reason": None}]})

    def think(self, text):
        return self.write(text, "reasoning_content")

    def finish(self, reason="stop", tokens=5):
        self.event({"choices": [{"index": 0, "delta": {}, "finish_reason": reason}]})
        self.event({"choices": [], "usage": {"prompt_tokens": 9, "completion_tokens": tokens}})
        self.raw("data: [DONE]\n\n").break_off()

    def break_off(self):
        self._pieces.put(None)

    async def pieces(self):
        try:
            while True:
                if self._pieces.empty():
                    await asyncio.sleep(0.005)
                elif (piece := self._pieces.get()) is not None:
                    yield piece
                else:
                    return
        finally:
            self.closed.set()


class ScriptedServer:
    """The page, at `/` and under `/proxy/`, with an API that gives the replies that it was told to, or else "Fine."."""

    def __init__(self, url):
        self.url = url
        self.reset()

    def reset(self):
        self.models = [model("acme/small"), model("acme/large")]
        self.key = None
        self.requests, self.paths, self._replies = [], [], []

    def next_stream(self):
        stream = Stream()
        self._replies.append(StreamingResponse(stream.pieces(), media_type="text/event-stream"))
        return stream

    def next_answer(self, text):
        self.next_stream().write(text).finish()

    def next_error(self, status, message, code=None):
        self._replies.append(JSONResponse(error_body(message, code), status))

    def next_proxy_error(self):
        self._replies.append(Response("<h1>Bad gateway</h1>", 502, media_type="text/html"))

    def app(self):
        routes = [
            *page_routes(),
            Route("/v1/models", self._list_models),
            Route("/v1/chat/completions", self._complete, methods=["POST"]),
        ]
        site = Starlette(routes=[*routes, Mount("/proxy", routes=routes)])

        async def recording_paths(scope, receive, send):
            self.paths.append(scope["path"])
            await site(scope, receive, send)

        return recording_paths

    def _refusal(self, request):
        if self.key is None or request.headers.get("Authorization") == f"Bearer {self.key}":
            return None
        return JSONResponse(error_body("Wrong key.", "invalid_api_key"), 401)

    async def _list_models(self, request):
        return self._refusal(request) or JSONResponse({"object": "list", "data": self.models})

    async def _complete(self, request):
        if refusal := self._refusal(request):
            return refusal
        self.requests.append(await request.json())
        if not self._replies:
            self.next_answer("Fine.")
        return self._replies.pop(0)


@contextmanager
def scripted_server():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        scripted = ScriptedServer(f"http://127.0.0.1:{listener.getsockname()[1]}/")
        config = uvicorn.Config(scripted.app(), lifespan="off", log_config=None, timeout_graceful_shutdown=1)
        server = uvicorn.Server(config)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        while thread.is_alive() and not server.started:
            time.sleep(0.01)
        try:
            yield scripted
        finally:
            server.should_exit = True
            thread.join()
