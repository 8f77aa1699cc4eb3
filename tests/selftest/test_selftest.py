"""The self-test passes here, covers every primitive and format, and fails when a kernel is wrong."""

import subprocess
import sys
import weakref
from collections import deque

import numpy as np
import pytest

import einloom as el
from einloom._backends.cpu.device import CPU
from einloom._backends.cpu.kernels import attention, functions, paged_attention, rounded_rows
from einloom._backends.cpu.runtime import loader
from einloom._errors import AllocationError
from einloom._selftest import speeds, suite
from einloom._selftest.checking import Compared, MachineCheck, judge
from einloom._selftest.machine import anonymous
from einloom._storage.block_table import FORMATS
from tests.support.commands import refusal, run
from tests.support.primitives import primitives_in, traced_primitives
from tests.support.selftests import failed, only, report


@pytest.mark.slow
def test_all_checks_pass_and_every_primitive_and_format_has_one(monkeypatch):
    compiled, compile_ = set(), type(CPU).compile

    def noting(device, graph, *rest):
        compiled.update(primitives_in(graph))
        return compile_(device, graph, *rest)

    monkeypatch.setattr(type(CPU), "compile", noting)
    monkeypatch.setattr(speeds, "_LONG_RUN", 0)
    status, found = report()
    assert (status, failed(found), found["device"]) == (0, [], "cpu")
    # The checks of gradients trace these, but differentiating replaces them before a device sees them.
    replaced = {"attention_tangent", "custom_vjp", "custom_vjp_tangent", "delta_rule_tangent", "head_loss"}
    assert {primitive.name for primitive in traced_primitives() - compiled} == {*replaced, "print"}
    names = [check["name"] for check in found["checks"]]
    assert len(set(names)) == len(names)
    assert {f"{format_} {use}" for format_ in FORMATS for use in ("product, few rows", "gather")} <= set(names)
    assert {"einloom", "Python", "OS", "numpy", "llvmlite", "LLVM"} <= found["versions"].keys()
    assert len(found["speeds"]) == 6 and all(speed["value"] > 0 for speed in found["speeds"])


@pytest.fixture
def own_kernels(monkeypatch, tmp_path):
    """A broken kernel has the key of the sound one, so neither may be found in place of the other."""
    monkeypatch.setenv("EINLOOM_CACHE", str(tmp_path))
    monkeypatch.setattr(loader, "_loaded", weakref.WeakValueDictionary())
    monkeypatch.setattr(loader, "_recent", deque())


def _slightly_off(function):
    return lambda *arguments: function(*arguments) * 1.0001


def _break_tanh(monkeypatch):
    monkeypatch.setitem(functions.FUNCTIONS, "tanh", _slightly_off(functions.FUNCTIONS["tanh"]))


def _break_integer_products(monkeypatch):
    monkeypatch.setattr(rounded_rows.RoundedRun, "step", _slightly_off(rounded_rows.RoundedRun.step))


def _break_attention(monkeypatch, module=attention):
    finish = module.finish
    monkeypatch.setattr(module, "finish", lambda peak, mass: finish(peak, mass * 1.0001))


@pytest.mark.parametrize(
    ("damage", "wanted"),
    [
        (_break_tanh, ["tanh"]),
        (_break_integer_products, ["q4_k product, few rows"]),
        (_break_attention, ["causal attention"]),
        (lambda patch: _break_attention(patch, paged_attention), ["decoding one prompt"]),
    ],
)
def test_a_kernel_that_is_off_by_a_ten_thousandth_fails(own_kernels, monkeypatch, damage, wanted):
    only(monkeypatch, *dict.fromkeys([*wanted, "tanh", "exp"]))
    damage(monkeypatch)
    status, found = report()
    assert (status, failed(found)) == (1, wanted)
    assert found["checks"][0]["error"] > 0
    done = run("selftest")
    assert done.exit_code == 1 and f"FAILED {wanted[0]}\n" in done.stdout and "checks FAILED" in done.stdout


def _giving(got, wanted, dtype="float32"):
    return MachineCheck("made up", lambda *_: [Compared(np.array(got, dtype), np.array(wanted, dtype))])


@pytest.mark.parametrize(
    ("check", "passed", "error"),
    [
        (_giving([np.nan, np.inf, 1 + 2**-17], [np.nan, np.inf, 1]), True, 2**-17),
        (_giving([np.inf, 1 + 2**-16], [np.inf, 1]), False, 2**-16),
        (_giving([0, np.nan], [0, 1]), False, None),
        (_giving([1], [np.nan]), False, None),
        (_giving([np.inf], [-np.inf]), False, None),
        (_giving([1, 1], [1]), False, None),
        (_giving([1 + 2**-7], [1], "bfloat16"), True, 2**-7),
        (_giving([1 + 2**-6], [1], "bfloat16"), False, 2**-6),
        (_giving([2**62 + 1], [2**62], "int64"), False, 1),
        (_giving([True], [False], "bool"), False, 1),
    ],
)
def test_what_passes(monkeypatch, check, passed, error):
    only(monkeypatch, check)
    status, found = report()
    assert (status, found["checks"][0]["passed"], found["checks"][0]["error"]) == (1 - passed, passed, error)


def test_tf32_widens_the_tolerance_only_on_a_gpu(monkeypatch):
    check = _giving([1.001], [1])._replace(of_fusion=True)  # which spares opening the device
    assert not judge(check, "cuda:0").passed
    monkeypatch.setenv("EINLOOM_TF32", "1")
    assert judge(check, "cuda:0").passed and not judge(check, "cpu").passed


def test_a_check_that_raises_stops_no_other_and_the_report_tells_no_secret(monkeypatch):
    def fault(*_):
        raise el.DeviceError("cannot open '/home/ada l/.cache/k.so' \x1b[2J")

    only(monkeypatch, MachineCheck("first", fault), MachineCheck("second", fault), "exp")
    for name in ("MLX_ENABLE_TF32", "EINLOOM_TF32", "EINLOOM_CPU"):  # opening MLX sets the first
        monkeypatch.delenv(name, raising=False)
    for name, value in {"HOME": "/home/ada l", "EINLOOM_API_KEY": "ada's key", "EINLOOM_THREADS": "1"}.items():
        monkeypatch.setenv(name, value)
    status, found = report()
    assert (status, failed(found), found["settings"]) == (1, ["first", "second"], {"EINLOOM_THREADS": "1"})
    text = run("selftest").stdout
    assert "FAILED first; second\n    DeviceError: cannot open '.../k.so'" in text and "2 of 3 checks FAILED" in text
    assert "ada" not in text + str(found) and "\x1b" not in text


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("in /scratch/ada/venv/lib.so: a/b", "in .../lib.so: a/b"),
        (r"'C:\\Users\\ada\\lib.dll'", r"'...\\lib.dll'"),
        ("3 GB/s, x / y", "3 GB/s, x / y"),
    ],
)
def test_folders_are_left_out(text, wanted):
    assert anonymous(text) == wanted


def test_the_last_line_names_a_check_that_kills_the_process():
    script = (
        "import os; from einloom._cli.main import main; from einloom._selftest import checking, suite\n"
        "suite.all_checks = lambda: [checking.MachineCheck('fatal', lambda *_: os._exit(9))] * 2\n"
        "main()"
    )
    done = subprocess.run([sys.executable, "-c", script, "selftest"], capture_output=True, text=True)
    assert done.returncode == 9 and done.stderr.splitlines()[-1] == "check 1/2: fatal"
    assert np.__version__ in done.stdout


def test_a_measurement_keeps_the_largest_size_that_fits(monkeypatch):
    def workload(size):
        if size > 8:
            raise AllocationError("too large")
        return speeds.TimedWork([el.ones(size)], size, str(size))

    monkeypatch.setattr(speeds, "_LONG_RUN", np.inf)
    monkeypatch.setattr(speeds, "_LONG_PLACING", np.inf)
    trial = speeds.Trial("made up", "GB/s", el.exp, [4, 8, 16], workload)
    monkeypatch.setattr(speeds, "trials", lambda: [trial, trial._replace(sizes=[16])])
    fitted, unfitted = suite.measure_speeds("cpu")
    assert (fitted.size, fitted.problem) == ("8", None)
    assert (unfitted.value, unfitted.problem) == (None, "AllocationError: too large")


@pytest.mark.parametrize("name", ["cuda:999", "tpu"])
def test_an_absent_device(name):
    assert refusal("selftest", "--device", name, "--json").startswith("einloom: ")
