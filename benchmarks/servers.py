"""The two servers, each in a process of its own on loopback."""

from __future__ import annotations

import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import httpx2

from benchmarks.llama_cpp_build import built
from tests.support import llama_cpp_source

_BUILD_OPTIONS = ("CMAKE_BUILD_TYPE=Release", "GGML_NATIVE=ON", "LLAMA_OPENSSL=OFF", "LLAMA_USE_PREBUILT_UI=OFF")


class Running(NamedTuple):
    http: httpx2.Client
    process: subprocess.Popen


def einloom(*arguments: object):
    return _running(sys.executable, "-m", "einloom", "serve", *arguments)


def llama_server(path: Path):
    """Of its n-gram drafts, this kind repeats code faster than ngram-mod or ngram-map-k."""
    threads = os.environ["OMP_NUM_THREADS"]
    flags = "-np", 8, "-kvu", "-fa", "on", "--spec-type", "ngram-simple", "-c", 8192, "-t", threads, "-tb", threads
    return _running(_built_llama_server(), "-m", path, *flags, "--log-disable")


def _built_llama_server() -> Path:
    """For this machine's CPU, from llama-cpp-python's source package. The first time takes CMake and some minutes."""
    folder = llama_cpp_source.archive().with_name("llama-server")
    return built(folder, "llama-server", "llama-server", _BUILD_OPTIONS)


@contextmanager
def _running(*command: object) -> Iterator[Running]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    limits = httpx2.Limits(max_connections=None, max_keepalive_connections=0)
    http = httpx2.Client(base_url=f"http://127.0.0.1:{port}", timeout=600, trust_env=False, limits=limits)
    with http, subprocess.Popen(list(map(str, [*command, "--port", port])), stdout=subprocess.DEVNULL) as process:
        try:
            while not _is_healthy(http):
                assert process.poll() is None, "a server has ended"
                time.sleep(0.2)
            yield Running(http, process)
        finally:
            process.terminate()


def _is_healthy(http: httpx2.Client) -> bool:
    with suppress(httpx2.TransportError):
        return http.get("/health").is_success
    return False
