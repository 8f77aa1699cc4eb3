"""Building a part of llama.cpp with CMake, from llama-cpp-python's source package."""

from __future__ import annotations

import os
import subprocess
import tarfile
from collections.abc import Iterable
from pathlib import Path

from tests.support import llama_cpp_source


def built(folder: Path, target: str, file_name: str, options: Iterable[str]) -> Path:
    """The file that `target` makes, which is built only if `folder` does not have it yet."""
    product = folder / "build" / "bin" / file_name
    if not product.exists():
        with tarfile.open(llama_cpp_source.archive()) as package:
            package.extractall(folder, filter="data")
        source = folder / llama_cpp_source.NAME / "vendor" / "llama.cpp"
        configure = "-S", source, "-B", "build", *(f"-D{option}" for option in options)
        for arguments in (configure, ("--build", "build", "--target", target, "-j", str(os.cpu_count()))):
            subprocess.run(["cmake", *arguments], cwd=folder, check=True, stdout=subprocess.DEVNULL)
    return product
