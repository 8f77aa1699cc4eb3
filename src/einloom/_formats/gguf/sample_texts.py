"""Texts on which a tokenizer shows what it does. They are the same on every run."""

from __future__ import annotations

import random
from collections.abc import Sequence

_PLAIN_PARTS = (
    *("the", "cat", "Hello", "WORLD", "camelCase", "HTTPServer", "a", "I", "snake_case", "word word", "IMGIMGABZ"),
    *("'s", "'S", "'t", "'re", "'LL", "'ve", "'m", "'d", "'", '"'),
    *("1", "23", "456", "7890", "1234567", "3.14"),
    *(" ", " ", " ", " ", "  ", "    ", " " * 11, "\t", "\n", "\n", "\n\n", "\r\n"),
    *(".", ",", "!", "?", "...", "-", "/", "(", ")", "{", "$", "+", "<", "=", "`", "~", "|", "#", "_", ":", "\\"),
)
_SENTENCES = (
    "un été à la mer, très chaud",
    "привет, мир 2024",
    "你好，世界。今天是2024年",
    "abc你好def ひらがなとカタカナ漢字",
    "안녕하세요, 세계",
    "مرحبا بالعالم",
    "a loom 🧵🧵 and 🙂!",
)
_RARE_PARTS = (
    *("é", "É", "ÉcoleÉté", "e\u0301", "ПриветМир", "ß", "ǅ", "ﬁ", "Ａ", "你好", "かな", "한글", "नमस्ते", "สวัสดี"),
    *("²", "½", "٣٤٥٦", "１２", "€", "©", "’s", "…", "，", "。", "—", "🧵", "\u200d", "\u00a0", "\u3000", "\x00"),
)


def plain_texts() -> list[str]:
    """Everyday text and code, on which two tokenizers must agree to count as the same."""
    return [*_SENTENCES, *mixtures(_PLAIN_PARTS, 400)]


def rare_texts() -> list[str]:
    """The corners of Unicode, where llama.cpp only approximates some tokenizers."""
    return mixtures((*_RARE_PARTS, *_RARE_PARTS, *_PLAIN_PARTS), 300)


def mixtures(parts: Sequence[str], count: int) -> list[str]:
    """Shortest first, so that the first to fail makes a clear example."""
    rng = random.Random(0)
    return sorted(("".join(rng.choices(parts, k=rng.randint(1, 12))) for _ in range(count)), key=len)
