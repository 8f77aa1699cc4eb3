"""Ways to damage a document or its bytes. EINLOOM_TEST_FUZZ=20 has the tests try twenty times as many."""

import copy
import os
import signal
from contextlib import contextmanager

import pytest

import einloom as el

EFFORT = int(os.environ.get("EINLOOM_TEST_FUZZ", "1"))
_SECONDS = 30
_ODD_VALUES = (
    *(None, True, 0, -1, 1, 3, 2**31 - 1, 2**64, 0.5, 1e-300, 1e38, float("nan"), float("inf")),
    *(
        "",
        "a",
        "../x.safetensors",
        "\0",
        "\ud800",
        "(",
        "x" * 5000,
        [],
        [[]],
        [None],
        [2**31 - 1],
        ["a", 1],
        {},
        {"": {}},
    ),
)


@contextmanager
def works_or_is_refused(case, refusals):
    def give_up(*_):
        pytest.fail(f"still at work after {_SECONDS} s")

    previous = signal.signal(signal.SIGALRM, give_up)
    signal.alarm(_SECONDS)
    try:
        yield
    except el.Error as error:
        refusals.append(str(error))
    except BaseException as error:
        error.add_note(f"with {case!r:.300}")
        raise
    finally:
        signal.alarm(0)
        signal.signal(signal.SIGALRM, previous)


def changed(document, random):
    """One value, at any depth, replaced or removed."""
    document = holder = copy.deepcopy(document)
    while True:
        key = random.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
        if not (isinstance(holder[key], dict | list) and holder[key] and random.random() < 0.8):
            break
        holder = holder[key]
    holder[key] = value = random.choice(_ODD_VALUES)
    if random.random() < 0.05:
        del holder[key]
    return document, (key, value)


def damaged(content, random, length):
    content = bytearray(content)
    for _ in range(random.choice([1, 1, 3])):
        place = random.randrange(length)
        content[place : place + random.choice([1, 1, 1, 0, 4])] = [random.choice([0, 1, 8, 9, 255, *b'"[{9-e\\'])]
    return bytes(content if random.random() < 0.95 else content[: random.randrange(len(content))])
