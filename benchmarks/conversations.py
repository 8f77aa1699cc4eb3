"""Chats, preferences and prompts of uneven length, made from Python's own manual."""

from pydoc_data.topics import topics

import numpy as np


def _words(rng: np.random.Generator, median: int) -> str:
    """Lengths are log-normal, as those of real messages roughly are."""
    manual = " ".join(topics[name] for name in sorted(topics)).split()
    start, count = rng.integers(len(manual) - 1000), int(np.clip(rng.lognormal(np.log(median), 0.7), 3, 5 * median))
    return " ".join(manual[start : start + count])


def _said(role: str, rng: np.random.Generator, median: int) -> list[dict[str, str]]:
    return [{"role": role, "content": _words(rng, median)}]


def chats(count: int) -> list[dict]:
    rng = np.random.default_rng(0)
    return [{"prompt": _said("user", rng, 25), "completion": _said("assistant", rng, 60)} for _ in range(count)]


def preferences(count: int) -> list[dict]:
    rng = np.random.default_rng(1)
    sides = {"prompt": ("user", 25), "chosen": ("assistant", 40), "rejected": ("assistant", 40)}
    return [{side: _said(role, rng, median) for side, (role, median) in sides.items()} for _ in range(count)]


def prompts(count: int) -> list[dict]:
    rng = np.random.default_rng(2)
    return [{"prompt": [{"role": "user", "content": f"Explain this: {_words(rng, 25)}"}]} for _ in range(count)]
