"""What the names of GGUF files say: which are parts of one model, and which model a tag such as Q4_K_M means."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from pathlib import PurePosixPath, PureWindowsPath
from typing import NamedTuple

SUFFIX = ".gguf"

# These are compiled on first use, since loading a file by its path needs only the first.
_PART = r"(?is)(.*)-([0-9]{5})-of-([0-9]{5})(\.gguf)"
_TYPE = r"(?:[it]?q[0-9]|b?f(?:p?16|p?32)|(?:mx|nv)fp4)"  # how the name of a stored type starts
_TYPE_IN_NAME = rf"(?ai)(?<![a-z0-9]){_TYPE}\w*"
# Files that go with a model: an image encoder, or heads that draft tokens.
_COMPANION = r"(?i)mmproj|^(?:mtp|eagle3|dflash|dspark)-"


class PartName(NamedTuple):
    """As in x-00002-of-00003.gguf."""

    stem: str
    number: int  # from 1
    total: int
    suffix: str

    @staticmethod
    def of(name: str) -> PartName | None:
        found = re.fullmatch(_PART, name)
        if found is None or not 1 <= int(found[2]) <= int(found[3]):
            return None
        return PartName(found[1], int(found[2]), int(found[3]), found[4])

    def sibling(self, number: int) -> str:
        return f"{self.stem}-{number:05}-of-{self.total:05}{self.suffix}"


class Candidate(NamedTuple):
    """A whole file or a split one, by the path of its first part in a repository."""

    first: str

    @property
    def files(self) -> list[str]:
        part = PartName.of(self.first)
        return [part.sibling(number) for number in range(1, part.total + 1)] if part else [self.first]

    @property
    def stem(self) -> str:
        part = PartName.of(self.first)
        return part.stem if part else self.first[: -len(SUFFIX)]

    @property
    def is_model(self) -> bool:
        name = PurePosixPath(self.stem).name
        # Some publishers also mark the models that were quantised with an importance matrix, but those name a type.
        is_importance_matrix = "imatrix" in name.lower() and not re.search(_TYPE_IN_NAME, self.stem)
        return not (is_importance_matrix or re.search(_COMPANION, name))

    def has_tag(self, tag: str) -> bool:
        """As a whole word, so that Q4_K is not in Q4_K_M, nor F16 in BF16. A type may follow an underscore too."""
        separators = "-./ _" if re.match(_TYPE, tag, re.IGNORECASE) else "-./ "
        return bool(re.search(rf"(?:^|[{separators}]){re.escape(tag)}(?:[-./ ]|$)", self.stem, re.IGNORECASE))


def is_gguf_name(name: str) -> bool:
    return name.lower().endswith(SUFFIX)


def candidates(names: Iterable[str], selector: str | None = None) -> list[Candidate]:
    """The models among these files that have the tag, or the file name, `selector`. Without one, all of them."""
    usable = sorted(name for name in names if is_gguf_name(name) and _is_plain(name))
    if selector is not None and is_gguf_name(selector):
        return _grouped(_files_called(selector, usable))
    return [model for model in _grouped(usable) if model.is_model and (selector is None or model.has_tag(selector))]


def selector_for(model: Candidate, models: Sequence[Candidate]) -> str:
    """Its type, if that tells it from the other models. Otherwise its file."""
    for tag in reversed(re.findall(_TYPE_IN_NAME, model.stem)):
        if [other for other in models if other.has_tag(tag)] == [model]:
            return str(tag)
    return model.first


def _files_called(wanted: str, names: Sequence[str]) -> list[str]:
    """The folder may be left out, and the letter case counts only where it tells files apart."""
    if wanted in names:
        return [wanted]
    return [name for name in names if f"/{name.lower()}".endswith(f"/{wanted.lower()}")]


def _grouped(names: Iterable[str]) -> list[Candidate]:
    firsts = (part.sibling(1) if (part := PartName.of(name)) else name for name in names)
    return [Candidate(first) for first in dict.fromkeys(firsts)]


def _is_plain(name: str) -> bool:
    """A repository's names become paths in the cache, and are shown in a terminal."""
    path = PureWindowsPath(name)  # which knows both separators and drives
    return name.isprintable() and not path.anchor and ".." not in path.parts
