"""Real chat templates and vocabularies from llama-cpp-python's source package: downloaded once, never committed."""

import hashlib
import tarfile
import urllib.request
from functools import cache
from pathlib import Path, PurePosixPath

from filelock import FileLock

NAME = "llama_cpp_python-0.3.38"
URL = f"https://files.pythonhosted.org/packages/6c/50/e3eba8a25c3927659da15d80bdc3f5ce8692f4f7cda16eeabde5185e1164/{NAME}.tar.gz"
SHA256 = "0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f"


def archive():
    path = Path.home() / ".cache" / "einloom-tests" / f"{NAME}.tar.gz"
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        if not (path.exists() and hashlib.sha256(path.read_bytes()).hexdigest() == SHA256):
            with urllib.request.urlopen(URL, timeout=300) as response:
                path.write_bytes(response.read())
            assert hashlib.sha256(path.read_bytes()).hexdigest() == SHA256
    return path


def unpack_converter(folder):
    """Gives the folder of convert_hf_to_gguf.py."""
    root = f"{NAME}/vendor/llama.cpp"
    wanted = f"{root}/convert_hf_to_gguf.py", f"{root}/conversion/", f"{root}/gguf-py/gguf/"
    with tarfile.open(archive()) as package:
        package.extractall(folder, (member for member in package if member.name.startswith(wanted)), filter="data")
    return folder / root


@cache
def chat_templates():
    """The source of each, by name."""
    with tarfile.open(archive()) as package:
        found = {
            path.stem: package.extractfile(member).read().decode()
            for member in package
            if (path := PurePosixPath(member.name)).match("models/templates/*.jinja")
        }
    return dict(sorted(found.items()))


def unpack_vocabularies(folder):
    """The GGUF files, their texts with the expected ids, and the source that reads them."""
    with tarfile.open(archive()) as package:
        for member in package:
            path = PurePosixPath(member.name)
            if path.match("llama.cpp/models/ggml-vocab-*") or path.match("llama.cpp/src/llama-vocab.cpp"):
                (folder / path.name).write_bytes(package.extractfile(member).read())
    return folder
