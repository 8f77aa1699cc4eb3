"""From starting a process to its first token, and the memory that a short chat takes."""

from __future__ import annotations

import compileall
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial

from huggingface_hub import hf_hub_download

import einloom as el
from benchmarks.harness import MODEL, Comparison, interleave, megabytes, milliseconds, peak_memory

_OURS = f"""
import einloom as el
print(el.models.load({MODEL!r}).generate("The three primary colours are", max_tokens=1).text, flush=True)
"""
_THEIRS = f"""
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
tokenizer = AutoTokenizer.from_pretrained({MODEL!r}, local_files_only=True)
model = AutoModelForCausalLM.from_pretrained({MODEL!r}, dtype=torch.float32, local_files_only=True)
ids = model.generate(**tokenizer("The three primary colours are", return_tensors="pt"), max_new_tokens=1)
print(tokenizer.decode(ids[0, -1:]), flush=True)
"""
_CHAT = f"""
import os, tempfile
import einloom as el
with tempfile.TemporaryDirectory() as os.environ["EINLOOM_CACHE"]:
    model, messages = el.models.load({MODEL!r}), []
    for question in ("What is a loom?", "Who invented it?", "How does it work?"):
        messages.append(dict(role="user", content=question))
        messages.append(dict(role="assistant", content=model.generate(messages, max_tokens=100).text))
"""


def _first_line_seconds(script: str, **settings: str) -> float:
    start = time.perf_counter()
    command, environment = [sys.executable, "-c", script], os.environ | settings
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert process.stdout is not None and process.stdout.readline() == b" the\n"
        return time.perf_counter() - start


def _import_seconds(module: str) -> float:
    script = f"import time; start = time.perf_counter(); import {module}; print(time.perf_counter() - start)"
    return float(subprocess.check_output([sys.executable, "-c", script]))


def _cold() -> float:
    with tempfile.TemporaryDirectory() as cache:
        return _first_line_seconds(_OURS, EINLOOM_CACHE=cache)


def compare() -> Iterator[Comparison]:
    # pip has done this for the peer, but does not for a checkout.
    compileall.compile_dir(os.path.dirname(el.__file__), quiet=1)
    # The warm row lies closer to its goal than a few rounds can resolve.
    for cache, ours, goal, rounds in (("empty", _cold, 1, 5), ("warm", lambda: _first_line_seconds(_OURS), 6, 21)):
        timings = interleave(ours, lambda: _first_line_seconds(_THEIRS), rounds=rounds)
        yield Comparison(f"first token, {cache} kernel cache", "Transformers", *timings, "{:.2f} s".format, goal)
    timings = interleave(partial(_import_seconds, "einloom"), partial(_import_seconds, "jax"), rounds=9)
    yield Comparison("`import einloom`", "JAX", *timings, milliseconds, goal=5)
    budget = os.path.getsize(hf_hub_download(MODEL, "model.safetensors")) + 300e6
    yield Comparison(
        "peak memory, short chat", "checkpoint + 300 MB", [peak_memory(_CHAT)], [budget], megabytes, goal=1
    )
