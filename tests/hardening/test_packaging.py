"""What a user installs: outside the checkout, with no extras, and with nothing on the PATH."""

import os
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from tests.support.checkpoints import SMOL
from tests.support.serving import serve_command

ROOT = Path(__file__).parents[2]


def call(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def bytes_of_packages(environment):
    return sum(path.lstat().st_size for path in environment.glob("lib/*/site-packages/**/*"))


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_answers(source, tmp_path):
    if source == "wheel":
        call(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT)
    elif not (ROOT / ".git").exists():
        pytest.skip("this copy is not a git repository")
    folder = tmp_path / "environment"
    venv.create(folder, with_pip=True)
    empty = bytes_of_packages(folder)
    settings = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    wanted = next(tmp_path.glob("*.whl")) if source == "wheel" else f"git+{ROOT.as_uri()}"
    call(folder / "bin" / "pip", "install", wanted, env=settings)

    settings |= {"PATH": str(tmp_path), "EINLOOM_CACHE": str(tmp_path / "cache")}
    answer = call(
        folder / "bin" / "einloom", "generate", SMOL, "What is the capital of France?", env=settings, cwd=folder
    )
    assert answer == "The capital of France is Paris.\n"
    with serve_command(SMOL, program=[folder / "bin" / "einloom"], env=settings, cwd=folder) as (site, *_):
        assert site.http.get("/").is_success and site.http.get("/page/main.js").is_success
        question = {"model": SMOL, "input": "What is the capital of France?", "temperature": 0}
        assert site.openai.responses.create(**question).output_text == answer.strip()
    (package,) = folder.glob("lib/*/site-packages/einloom")
    assert (package / "py.typed").exists() and (package / "_backends" / "cuda" / "kernels" / "elements.cuh").exists()
    assert bytes_of_packages(folder) - empty < 400e6
