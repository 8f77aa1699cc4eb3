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
from benchmarks import files
from benchmarks.harness import HEADLINE_MODEL, MODEL, Comparison, interleave, megabytes, milliseconds, peak_memory

_OURS = """
import einloom as el
print(el.models.load({source!r}).generate("The three primary colours are", max_tokens=1).text, flush=True)
"""
_LLAMA_CPP = """
import os, llama_cpp
threads = int(os.environ["OMP_NUM_THREADS"])
peer = llama_cpp.Llama({source!r}, n_threads=threads, n_threads_batch=threads, flash_attn=True, verbose=False)
print(peer("The three primary colours are", max_tokens=1, temperature=0)["choices"][0]["text"], flush=True)
"""
_TRANSFORMERS = f"""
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


def _first_line(script: str, **settings: str) -> tuple[bytes, float]:
    start = time.perf_counter()
    command, environment = [sys.executable, "-c", script], os.environ | settings
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert process.stdout is not None
        return process.stdout.readline(), time.perf_counter() - start


def _seconds_to_print(token: bytes, script: str, is_cold: bool = False) -> float:
    with tempfile.TemporaryDirectory() as empty:
        printed, elapsed = _first_line(script, EINLOOM_CACHE=empty) if is_cold else _first_line(script)
    assert printed == token and token.strip(), "the two disagree on the token"
    return elapsed


def _first_token(
    name: str, source: str, peer: str, theirs: str, goals: tuple[float | None, float]
) -> Iterator[Comparison]:
    token, _ = _first_line(theirs)
    for cache, goal, rounds in zip(("empty", "warm"), goals, (3, 15)):
        ours = partial(_seconds_to_print, token, _OURS.format(source=source), is_cold=cache == "empty")
        timings = interleave(ours, partial(_seconds_to_print, token, theirs), rounds)
        yield Comparison(f"{name}, first token, {cache} cache", peer, *timings, "{:.2f} s".format, goal)


def _import_seconds(module: str) -> float:
    script = f"import time; start = time.perf_counter(); import {module}; print(time.perf_counter() - start)"
    return float(subprocess.check_output([sys.executable, "-c", script]))


def compare() -> Iterator[Comparison]:
    # pip has done this for the peer, but does not for a checkout.
    compileall.compile_dir(os.path.dirname(el.__file__), quiet=1)
    for name, model in (("1.7B", HEADLINE_MODEL), ("135M", MODEL)):
        path = str(files.mixed(model, "Q4_K_M"))
        yield from _first_token(f"{name} Q4_K_M", path, "llama.cpp", _LLAMA_CPP.format(source=path), (None, 0.67))
    yield from _first_token("135M", MODEL, "Transformers", _TRANSFORMERS, (1, 6))
    timings = interleave(partial(_import_seconds, "einloom"), partial(_import_seconds, "jax"), rounds=9)
    yield Comparison("`import einloom`", "JAX", *timings, milliseconds, goal=5)
    budget = os.path.getsize(hf_hub_download(MODEL, "model.safetensors")) + 300e6
    yield Comparison(
        "peak memory, short chat", "checkpoint + 300 MB", [peak_memory(_CHAT)], [budget], megabytes, goal=1
    )
