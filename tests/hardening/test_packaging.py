"""What a user installs: outside the checkout, with no extras, and with nothing on the PATH."""

import json
import os
import subprocess
import sys
import tarfile
import tomllib
import venv
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.support.checkpoints import SMOL
from tests.support.serving import serve_command

ROOT = Path(__file__).parents[2]
SETTINGS = tomllib.loads((ROOT / "pyproject.toml").read_text())
VERSION = SETTINGS["project"]["version"]
VARIABLES = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
MOST_BYTES = 450e6
QUESTION, ANSWER = "What is the capital of France?", "The capital of France is Paris."


def call(*command, env=VARIABLES, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=env, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def files_in(folder, start):
    files = (path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {path.relative_to(start).as_posix() for path in files}


def at_its_floor(dependency):
    requirement = Requirement(dependency)
    (floor,) = (bound.version for bound in requirement.specifier if bound.operator == ">=")
    return f"{requirement.name}=={floor}"


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """A folder with the sdist, unpacked too, and with the wheel that is made from it."""
    folder, tools = tmp_path_factory.mktemp("built"), tmp_path_factory.mktemp("tools")
    call(sys.executable, "-m", "pip", "install", "--no-compile", "-t", tools, *SETTINGS["build-system"]["requires"])
    build = [sys.executable, "-m", "hatchling", "build", "--directory", folder, "--target"]
    variables = VARIABLES | {"PYTHONPATH": str(tools)}
    call(*build, "sdist", env=variables, cwd=ROOT)
    with tarfile.open(folder / f"einloom-{VERSION}.tar.gz") as sdist:
        sdist.extractall(folder, filter="data")
    call(*build, "wheel", env=variables, cwd=folder / f"einloom-{VERSION}")
    return folder


@pytest.fixture
def wheel(built):
    return built / f"einloom-{VERSION}-py3-none-any.whl"


def test_the_sdist_has_the_source_and_the_manual(built):
    unpacked = built / f"einloom-{VERSION}"
    beside = {"pyproject.toml", "README.md", "LICENSE", "PKG-INFO", ".gitignore"}
    wanted = files_in(ROOT / "src" / "einloom", ROOT) | files_in(ROOT / "docs", ROOT) | beside
    assert files_in(unpacked, unpacked) == wanted


def test_the_wheel_has_the_package_and_its_licence(wheel):
    described = ("METADATA", "WHEEL", "RECORD", "entry_points.txt", "licenses/LICENSE")
    wanted = files_in(ROOT / "src" / "einloom", ROOT / "src") | {f"einloom-{VERSION}.dist-info/{n}" for n in described}
    with zipfile.ZipFile(wheel) as archive:
        assert set(archive.namelist()) == wanted


def install(folder, *arguments):
    """Every dependency must come as a wheel, since a user may have no compiler."""
    venv.create(folder, with_pip=False, symlinks=True)
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin" / "python"]
    call(*pip, "install", "--only-binary", ":all:", *arguments)


def check_that_it_answers(folder):
    einloom = folder / "bin" / "einloom"
    own = {"PATH": str(folder / "nothing"), "EINLOOM_CACHE": str(folder.with_name("cache"))}
    options = {"env": VARIABLES | own | {"PYTHONWARNINGS": "error::DeprecationWarning"}, "cwd": folder}
    assert call(einloom, "--version", **options) == f"einloom {VERSION}\n"
    assert call(einloom, "generate", SMOL, QUESTION, **options) == f"{ANSWER}\n"
    with serve_command(SMOL, program=[einloom], **options) as (site, *_):
        for file in (ROOT / "src" / "einloom" / "_server" / "page").iterdir():
            assert site.http.get("/" if file.name == "index.html" else f"/page/{file.name}").is_success
        question = {"model": SMOL, "input": QUESTION, "temperature": 0}
        assert site.openai.responses.create(**question).output_text == ANSWER
        schema = {"type": "object", "properties": {"city": {"const": "Paris"}}, "required": ["city"]}
        form = {"type": "json_schema", "name": "capital", "schema": schema | {"additionalProperties": False}}
        held = site.openai.responses.create(**question, text={"format": form})
        assert json.loads(held.output_text) == {"city": "Paris"}


def test_the_wheel_with_the_oldest_dependencies(wheel, tmp_path):
    folder = tmp_path / "environment"
    install(folder, "--no-compile", wheel, *map(at_its_floor, SETTINGS["project"]["dependencies"]))
    check_that_it_answers(folder)


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="this copy is not a git repository")
def test_a_git_url_with_the_newest_dependencies(tmp_path):
    folder = tmp_path / "environment"
    install(folder, "pip", f"git+{ROOT.as_uri()}")
    check_that_it_answers(folder)
    paths = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
    size = sum(path.lstat().st_size for path in paths)
    print(f"the environment has {size / 1e6:.0f} MB")
    assert size < MOST_BYTES
