"""Which files a path stands for: itself, the data in a folder, or what a pattern matches."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NoReturn

from einloom._errors import DataError
from einloom._terminal.text import counted
from einloom._training.data.files import RECORD_SUFFIXES, refuse_by_suffix

_TEXT_SUFFIXES = (".txt", ".text")
_DOCUMENT_SUFFIXES = (".md", ".markdown", ".rst")  # beside records, these describe them
_HIDDEN = (".", "~$", "__MACOSX", "__pycache__")
_ABOUT_THE_DATA = re.compile(
    r"(readme|licen[cs]e|copying|notice|citation|changelog)([._-].*)?\.(txt|md|markdown|rst)"
    r"|(dataset_infos?|dataset_dict|dataset-metadata|state|metadata|croissant)\.json|requirements\.txt"
)
_SPLIT_OF_WORD = {
    **dict.fromkeys(("train", "training"), "training"),
    **dict.fromkeys(("validation", "valid", "val", "dev", "eval", "evaluation"), "validation"),
    **dict.fromkeys(("test", "testing", "heldout", "holdout"), "test"),
}
_HUB_ID = re.compile(r"[\w-][\w.-]*/[\w.-]+")
_MOST_FILES_NAMED = 5


def data_files(path: Path, remark: Callable[[str], None]) -> list[Path]:
    """In the order of their names, which no file system changes."""
    if os.path.isdir(path):
        return _of_folder(path, remark)
    if os.path.lexists(path):
        return [path]
    if "*" in str(path):
        matches = sorted(Path(name) for name in glob.iglob(str(path), recursive=True) if os.path.isfile(name))
        if not matches:
            raise DataError(f"no file matches {path}")
        remark(f"{path}: matches {_named(matches, Path())}")
        return matches
    if _HUB_ID.fullmatch(str(path)) and path.suffix.lower() not in RECORD_SUFFIXES and not os.path.isdir(path.parent):
        raise DataError(
            f"cannot read {path}: No such file or directory. If it is a data set on the Hub, download its files, "
            f'or give el.finetune what datasets.load_dataset("{path}", split="train") returns'
        )
    return [path]  # opening it gives the system's reason


def _of_folder(folder: Path, remark: Callable[[str], None]) -> list[Path]:
    found = sorted(_visible(folder))
    candidates = [path for path in found if path.is_file() and not _ABOUT_THE_DATA.fullmatch(path.name.lower())]
    has_records = any(path.suffix.lower() in RECORD_SUFFIXES for path in candidates)
    suffixes = RECORD_SUFFIXES + _TEXT_SUFFIXES + (() if has_records else _DOCUMENT_SUFFIXES)
    files = [path for path in candidates if path.suffix.lower() in suffixes]
    skipped = sorted({*found} - {*files})
    if not files:
        for path in candidates:
            refuse_by_suffix(path)
        held = f", only {_named(skipped, folder)}; a pattern such as '{folder}/**/*.py' takes any" if skipped else ""
        raise DataError(f"{folder} has no data file ({', '.join(suffixes)}){held}")
    _check_splits(files, folder, remark)
    remark(f"{folder}: reading {_named(files, folder)}")
    if skipped:
        remark(f"{folder}: skipped as not data: {_named(skipped, folder)}")
    return files


def _visible(folder: Path) -> Iterator[Path]:
    """Its files, and the folders that are not entered: links, which may lead in a circle, and models or runs."""

    def refuse(error: OSError) -> NoReturn:
        raise DataError(f"cannot read {error.filename}: {error.strerror}")

    for parent, folders, files in os.walk(folder, onerror=refuse):
        yield from (Path(parent, name) for name in files if not name.startswith(_HIDDEN))
        inner = [Path(parent, name) for name in folders if not name.startswith(_HIDDEN)]
        closed = [path for path in inner if path.is_symlink() or _holds_weights(path)]
        yield from closed
        folders[:] = [path.name for path in inner if path not in closed]


def _holds_weights(folder: Path) -> bool:
    return any(folder.glob("*.safetensors")) or any(folder.glob("checkpoint/*.safetensors"))


def _check_splits(files: Sequence[Path], folder: Path, remark: Callable[[str], None]) -> None:
    first_of_split: dict[str | None, Path] = {}
    for path in files:
        first_of_split.setdefault(_split_of(path.relative_to(folder)), path)
    named = {split: path for split, path in first_of_split.items() if split}
    if len(named) > 1:
        parts = " and ".join(f"{split} data ({path.relative_to(folder)})" for split, path in named.items())
        raise DataError(
            f"{folder} has {parts}, which should not be mixed; give one file, or a pattern in quotes, "
            f"such as '{_pattern_for(named.get('training') or next(iter(named.values())))}'"
        )
    if None in first_of_split and (held_out := named.get("test") or named.get("validation")):
        remark(f"{held_out}: this is named like held-out data, but is read with the rest of the folder")


def _split_of(relative: Path) -> str | None:
    """By the innermost part of the path that names one."""
    words = (word for part in reversed(relative.parts) for word in re.findall("[a-z]+", part.lower()))
    return next((_SPLIT_OF_WORD[word] for word in words if word in _SPLIT_OF_WORD), None)


def _pattern_for(path: Path) -> Path:
    words = [word for word in re.findall("[A-Za-z]+", path.name) if word.lower() in _SPLIT_OF_WORD]
    return path.with_name(f"*{words[0]}*" if words else f"*{path.suffix}")


def _named(paths: Sequence[Path], folder: Path) -> str:
    names = ", ".join(str(path.relative_to(folder) if folder.parts else path) for path in paths[:_MOST_FILES_NAMED])
    more = len(paths) - _MOST_FILES_NAMED
    return f"{names} and {counted(more, 'more file')}" if more > 0 else names
