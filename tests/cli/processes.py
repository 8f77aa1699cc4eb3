"""For tests that run the command as a process of its own."""

import os
import select
import sys

import pytest

from tests.support.tokenizers import byte_level

COMMAND = [sys.executable, "-m", "einloom"]
WITH_ESCAPES = "a\x1b[2Jé"
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and terminals")


def ids(text):
    return byte_level().encode(text).ids


def read_until(descriptor, ending):
    seen = b""
    while ending not in seen:
        assert select.select([descriptor], [], [], 120)[0], f"no {ending} in {seen[-200:]}"
        seen += os.read(descriptor, 4096)
    return seen
