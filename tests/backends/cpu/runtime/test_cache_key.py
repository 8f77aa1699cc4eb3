"""Machine code in the disk cache must never outlive the source that wrote it."""

import compileall
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import einloom as el
from einloom._backends.cpu.runtime.cache_key import GENERATOR_SOURCES, PACKAGE, digest_of_generators

LIST_GENERATORS = """
import sys
import einloom

before = set(sys.modules)
from einloom._backends.cpu.kernels import generators, scheduler
from einloom._backends.cpu.runtime import native
print(*[sys.modules[name].__file__ for name in set(sys.modules) - before if name.startswith("einloom.")], sep="\\n")
"""
NEGATE = "import einloom as el; print(el.jit(lambda x: -x)(el.ones(3))[0].item(), el.stats().kernels_compiled > 0)"


@pytest.fixture
def package(tmp_path):
    return shutil.copytree(PACKAGE, tmp_path / "einloom", ignore=shutil.ignore_patterns("__pycache__"))


def run(script, package):
    settings = {"PYTHONPATH": str(package.parent), "EINLOOM_CACHE": str(package.parent / "cache")}
    command = [sys.executable, "-B", "-c", script]
    return subprocess.run(command, env=os.environ | settings, capture_output=True, text=True, check=True).stdout


def test_editing_any_file_that_a_generator_imports_changes_the_key(package):
    paths = [Path(line) for line in run(LIST_GENERATORS, package).splitlines() if not line.endswith("__init__.py")]
    assert {"products.py", "attention_decoding.py", "scheduler.py", "kernels.py"} <= {path.name for path in paths}
    for path in paths:
        before = digest_of_generators(package)
        path.write_bytes(path.read_bytes() + b"# edited\n")
        assert digest_of_generators(package) != before, f"add {path.relative_to(package)} to GENERATOR_SOURCES"


def test_an_edited_generator_runs_in_place_of_the_cached_code(package):
    assert [run(NEGATE, package), run(NEGATE, package)] == ["-1.0 True\n", "-1.0 False\n"]
    functions = package / "_backends" / "cpu" / "kernels" / "functions.py"
    functions.write_bytes(functions.read_bytes() + b'FUNCTIONS["negative"] = lambda x: x + x\n')
    assert run(NEGATE, package) == "2.0 True\n"


@pytest.mark.parametrize("pattern", GENERATOR_SOURCES)
def test_a_pattern_that_matches_nothing_is_an_error(pattern, package):
    for path in package.glob(pattern):
        path.unlink()
    with pytest.raises(el.Error, match="kernel cache's key needs"):
        digest_of_generators(package)


def test_without_its_source_einloom_runs_and_caches_nothing(package):
    assert compileall.compile_dir(package, legacy=True, quiet=1)
    for path in package.rglob("*.py"):
        path.unlink()
    assert run(NEGATE, package) == "-1.0 True\n"
    assert not (package.parent / "cache").exists()
