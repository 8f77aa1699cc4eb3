"""Compiling a grammar in another process first.

llguidance's limits do not cover all of its work. A schema of a few kilobytes can make it exhaust the memory or the
stack, and either ends the process.
"""

from __future__ import annotations

import json
import re
import subprocess
import sys
from collections.abc import Mapping

from einloom._errors import DataError, warn

_MOST_SECONDS, _MOST_BYTES = 3, 1 << 30
_STACK_BYTES = 4 << 20  # half of what a thread has on Linux
_LONGEST_WAIT_SECONDS = 60  # on a busy machine, or one with no limit on processor time
# The work is polynomial in the length and exponential in the branchings, so below both it is slight.
_HARMLESS_LENGTH, _HARMLESS_BRANCHINGS = 4_000, 16
_BRANCHING = re.compile(r'"(?:\$ref|anyOf|oneOf)"')
_PROGRAM = """
import contextlib, json, sys, threading, types
sys.path[:], lark, vocab_size, limits, seconds, memory, stack = json.load(sys.stdin)
import llguidance
tokens = [bytes([byte]) for byte in range(255)] + [b""] * vocab_size
tokenizer = llguidance.LLTokenizer(types.SimpleNamespace(
    is_tokenizer_wrapper=True, tokens=tokens, eos_token_id=None, bos_token_id=None, special_token_ids=[]
))
with contextlib.suppress(ImportError, OSError, ValueError):
    import resource
    for kind, most in (resource.RLIMIT_CORE, 0), (resource.RLIMIT_CPU, seconds), (resource.RLIMIT_AS, memory):
        resource.setrlimit(kind, (most, most))
def attempt():
    print("begun", flush=True)
    llguidance.LLMatcher(tokenizer, lark, log_level=0, limits=llguidance.LLParserLimits(**limits)).compute_bitmask()
    print("ended", flush=True)
threading.stack_size(stack)
threading.Thread(target=attempt).start()
"""


def check_cost(lark: str, vocab_size: int, limits: Mapping[str, int], subject: str) -> None:
    """Raises unless llguidance can be trusted to return from this grammar, with it compiled or with an error."""
    if len(lark) <= _HARMLESS_LENGTH and len(_BRANCHING.findall(lark)) <= _HARMLESS_BRANCHINGS:
        return
    folders = [str(folder) for folder in sys.path if folder]
    progress = _run([folders, lark, vocab_size, limits, _MOST_SECONDS, _MOST_BYTES, _STACK_BYTES])
    if "begun" not in progress:
        warn("cannot start a Python process, so a grammar is compiled with no limit on time or memory")
    elif "ended" not in progress:
        raise DataError(
            f"{subject} is too complex: compiling it needs over {_MOST_SECONDS} s or {_MOST_BYTES >> 30} GiB; "
            "simplify it"
        )


def _run(arguments: list[object]) -> str:
    if getattr(sys, "frozen", False) or not sys.executable:  # it would start the application again
        return ""
    command = [sys.executable, "-I", "-c", _PROGRAM]
    try:
        output = subprocess.run(
            command, input=json.dumps(arguments).encode(), capture_output=True, timeout=_LONGEST_WAIT_SECONDS
        ).stdout
    except subprocess.TimeoutExpired:
        return "begun"
    except OSError:
        return ""
    return output.decode(errors="replace")
