"""Reading the manual's pages."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
FROM_LLAMA_CPP = ROOT / "docs" / "from-llama-cpp-and-ollama.md"


def text_of(page):
    return page.read_text(encoding="utf-8")


def blocks(text, language):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def without_blocks(text):
    return re.sub(r"```.*?```", "", text, flags=re.DOTALL)


def code_spans(text):
    return re.findall(r"`([^`\n]+)`", without_blocks(text))


def cells(text, column):
    """Of every table in the text, as one text."""
    return "\n".join(row.split("|")[1:-1][column] for row in re.findall(r"^\|.*\|$", text, re.MULTILINE))


def flags_in(text):
    return set(re.findall(r"(?<![\w-])--?[a-z][a-z-]*", text))
