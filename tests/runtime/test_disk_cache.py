import os
import subprocess
import sys

import pytest

from einloom._runtime import disk_cache

SCRIPT = "import einloom as el; print(el.jit(lambda x: x * {})(el.ones(3))[0].item(), el.stats().kernels_compiled)"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("EINLOOM_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "kernels"


def run(factor):
    """The result, and whether anything was compiled."""
    done = subprocess.run([sys.executable, "-c", SCRIPT.format(factor)], capture_output=True, text=True, check=True)
    result, compiled = done.stdout.split()
    return result, compiled != "0"


def test_a_later_process_compiles_only_what_is_new_or_damaged(folder):
    assert [run(0.0), run(0.0), run(-0.0)] == [("0.0", True), ("0.0", False), ("-0.0", True)]
    for entry in folder.iterdir():
        entry.write_bytes(entry.read_bytes()[:-9] + bytes(range(9)))
    assert [run(0.0), run(0.0)] == [("0.0", True), ("0.0", False)]


def test_an_unusable_folder_only_costs_time(folder):
    folder.parent.write_text("a file is in the way")
    assert run(2) == ("2.0", True)


def test_an_entry_counts_only_under_its_own_key_and_if_it_is_private(folder):
    disk_cache.write("a", b"code")
    assert disk_cache.read("a") == b"code" and folder.stat().st_mode & 0o077 == 0
    os.link(folder / "a", folder / "b")
    assert disk_cache.read("b") is None
    (folder / "a").chmod(0o666)
    assert disk_cache.read("a") is None


def test_the_entries_used_longest_ago_make_room(folder, monkeypatch):
    for age, key in enumerate("abc"):
        disk_cache.write(key, bytes(100))
        os.utime(folder / key, (age, age))
    disk_cache.read("a")
    monkeypatch.setattr(disk_cache, "LARGEST_SIZE", 300)
    disk_cache.sweep()
    assert sorted(os.listdir(folder)) == ["a", "c"]
