"""Ways to damage a document or its bytes. EINLOOM_TEST_FUZZ=20 has the tests try twenty times as many."""

import copy
import json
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


def _places(value):
    """Each list or object in it, with each of its keys."""
    for key in list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from _places(value[key])


class Grafter:
    """Changes a document with parts of its own kind, which get past the first checks as odd values seldom do."""

    def __init__(self, *donors):
        found = [(key, holder[key]) for holder, key in _places(list(donors))]
        self._values = [value for _, value in found]
        self._members = [(key, value) for key, value in found if isinstance(key, str)]

    def changed(self, document, random):
        document = copy.deepcopy(document)
        for _ in range(random.choice([1, 1, 2, 3])):
            if places := list(_places(document)):
                self._change(*random.choice(places), random)
        return document

    def _change(self, holder, key, random):
        value, (name, member) = holder[key], copy.deepcopy(random.choice(self._members))
        match random.choice(["odd", "other", "namesake", "added", "added", "removed", "moved", "wrapped"]):
            case "odd":
                holder[key] = copy.deepcopy(random.choice(_ODD_VALUES))
            case "other":
                holder[key] = copy.deepcopy(random.choice(self._values))
            case "namesake":
                namesakes = [other for its_key, other in self._members if its_key == key]
                holder[key] = copy.deepcopy(random.choice(namesakes or self._values))
            case "added" if isinstance(holder, dict):
                holder[name] = member
            case "added":
                holder.insert(random.randint(0, len(holder)), copy.deepcopy(value))
            case "removed":
                del holder[key]
            case "moved" if isinstance(holder, dict):
                holder[random.choice([name, key.upper()])] = holder.pop(key)
            case "moved":
                random.shuffle(holder)
            case "wrapped":
                holder[key] = random.choice([[value], {name: value}, json.dumps(value), repr(value)])


def random_text(random, pieces, most=5):
    return "".join(random.choices(pieces, k=random.randint(0, most)))


def random_json(random, text, key, depth=2):
    """`text` and `key` are called for each string and each key."""
    match random.choice(["text", "scalar", "list", "object"] if depth else ["text", "scalar"]):
        case "text":
            return text()
        case "scalar":
            return random.choice([None, True, False, 0, -7, 2**70, 0.5, -1e-7, 1e22, 3.0])
        case "list":
            return [random_json(random, text, key, depth - 1) for _ in range(random.randrange(3))]
    return {key(): random_json(random, text, key, depth - 1) for _ in range(random.randrange(3))}
