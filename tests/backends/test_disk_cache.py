import os
import subprocess
import sys

import pytest

from einloom._backends import disk_cache
from tests.support.commands import succeed

SCRIPT = "import einloom as el; print(el.jit(lambda x: x * {})(el.ones(3))[0].item(), el.stats().kernels_compiled)"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("EINLOOM_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "kernels"


def start(factor, setup=""):
    return subprocess.Popen(
        [sys.executable, "-c", f"{setup}\n{SCRIPT.format(factor)}"], stdout=subprocess.PIPE, text=True
    )


def outcome(process):
    """The result, and whether anything was compiled."""
    result, compiled = process.communicate()[0].split()
    assert process.returncode == 0
    return result, compiled != "0"


def run(factor, setup=""):
    return outcome(start(factor, setup))


def test_processes_share_a_cold_cache(folder):
    processes = [start(number % 2 + 2) for number in range(6)]
    assert [outcome(process)[0] for process in processes] == ["2.0", "3.0"] * 3
    assert [run(2), run(3)] == [("2.0", False), ("3.0", False)]
    assert not [entry for entry in folder.iterdir() if entry.suffix]  # none was left half written


def test_a_full_disk_leaves_no_part_of_an_entry(folder):
    full = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))"
    assert run(2, full) == ("2.0", True) and not os.listdir(folder)


def test_a_read_only_folder_is_still_read(folder):
    # Permissions do not bind root, so the calls that would change the folder are refused.
    read_only = """
import errno, os, sys
def refuse(event, arguments):
    if event in ("os.utime", "os.mkdir", "os.rename") or event == "open" and arguments[2] & os.O_CREAT:
        raise OSError(errno.EROFS, "Read-only file system")
sys.addaudithook(refuse)"""
    run(2)
    entries = sorted(os.listdir(folder))
    assert [run(2, read_only), run(3, read_only)] == [("2.0", False), ("3.0", True)]
    assert sorted(os.listdir(folder)) == entries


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
    os.link(disk_cache.path_of("a"), disk_cache.path_of("b"))
    assert disk_cache.read("b") is None
    disk_cache.path_of("a").chmod(0o666)
    assert disk_cache.read("a") is None


def test_the_entries_used_longest_ago_make_room_whatever_their_kind(folder, monkeypatch):
    entries = list(zip("abc", disk_cache.KINDS))
    for age, (key, kind) in enumerate(entries):
        disk_cache.write(key, bytes(100), kind)
        os.utime(disk_cache.path_of(key, kind), (age, age))
    disk_cache.read("a")
    monkeypatch.setattr(disk_cache, "LARGEST_SIZE", 450)
    monkeypatch.setattr(disk_cache, "_BYTES_BETWEEN_SWEEPS", 100)
    disk_cache.write("d", bytes(100))
    assert [key for key, kind in [*entries, ("d", "kernels")] if disk_cache.read(key, kind)] == ["a", "c", "d"]


def test_the_command_shows_the_cache_and_clears_nothing_else(folder):
    assert "in all        0.0 MiB of at most 512.0 MiB" in succeed("cache").stdout
    disk_cache.write("a", bytes(1 << 20))
    disk_cache.write("b", bytes(2 << 20), "programs")
    own = folder.parent / "programs" / "mine.py"
    own.write_text("print()")
    shown = succeed("cache").stdout.splitlines()
    assert shown[:3] == [f"folder        {folder.parent}", "kernels       1 in 1.0 MiB", "programs      1 in 2.0 MiB"]
    assert "in all        0.0 MiB" in succeed("cache", "--clear").stdout
    assert [path for path in folder.parent.rglob("*") if path.is_file()] == [own]
