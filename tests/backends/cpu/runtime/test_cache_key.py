"""Machine code and programs in the disk cache must never outlive the source that wrote them."""

import compileall
import math
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import einloom as el
from einloom._backends import own_source
from einloom._backends.cpu.runtime.cache_key import COMPILER_SOURCE
from einloom._backends.own_source import PACKAGE, OwnSource

LIST_GENERATORS = """
import sys
import einloom

before = set(sys.modules)
from einloom._backends.cpu.kernels import generators, scheduler
from einloom._backends.cpu.runtime import native, planner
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


def test_editing_any_file_that_the_compiler_or_a_generator_imports_changes_the_key(package, monkeypatch):
    monkeypatch.setattr(own_source, "IMPORTED_AT", math.inf)
    paths = [Path(line) for line in run(LIST_GENERATORS, package).splitlines() if not line.endswith("__init__.py")]
    assert {"products.py", "fusion.py", "scheduler.py", "simplify.py"} <= {path.name for path in paths}
    digest = OwnSource(COMPILER_SOURCE.parts, package).digest
    for path in paths:
        if path.parent.name != "_backends":  # which only keeps entries
            path.write_bytes(path.read_bytes() + b"# edited\n")
            before, digest = digest, OwnSource(COMPILER_SOURCE.parts, package).digest
            assert digest != before, f"add {path.relative_to(package)} to COMPILER_SOURCE"


@pytest.mark.parametrize("has_compiled", [False, True])
def test_a_process_whose_source_changes_under_it_writes_no_more_entries(has_compiled, package):
    """Its modules would be the old ones under the new key, or the new ones under the old."""
    script = f"""
import time, einloom as el
from einloom._backends import disk_cache
el.jit(el.exp)(el.ones(3)) if {has_compiled} else el.ones(3)
before = disk_cache.entries("kernels")
time.sleep(0.05)
with open({str(package / "_ops" / "shapes.py")!r}, "a") as file:
    file.write("# edited")
{NEGATE}
print(len(before) > 0, len(disk_cache.entries("kernels")) - len(before))
"""
    assert run(script, package) == f"-1.0 True\n{has_compiled} 0\n"


def test_an_edited_generator_runs_in_place_of_the_cached_code(package):
    assert [run(NEGATE, package), run(NEGATE, package)] == ["-1.0 True\n", "-1.0 False\n"]
    functions = package / "_backends" / "cpu" / "kernels" / "functions.py"
    functions.write_bytes(functions.read_bytes() + b'FUNCTIONS["negative"] = lambda x: x + x\n')
    assert run(NEGATE, package) == "2.0 True\n"


@pytest.mark.parametrize("part", ["_compiler", "_errors.py"])
def test_a_part_that_has_moved_is_an_error(part, package):
    (package / part).rename(package / "elsewhere")
    with pytest.raises(el.Error, match=f"the cache's key needs {part}"):
        print(OwnSource(COMPILER_SOURCE.parts, package).digest)


def test_without_its_source_einloom_runs_and_caches_nothing(package):
    assert compileall.compile_dir(package, legacy=True, quiet=1)
    for path in package.rglob("*.py"):
        path.unlink()
    assert run(NEGATE, package) == "-1.0 True\n"
    assert not (package.parent / "cache").exists()
