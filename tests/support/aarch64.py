"""Run each compiled call under qemu: its kernels and the scheduler become a program, and its memory a mapped file."""

import shutil
import subprocess
import tempfile
from functools import cache
from types import SimpleNamespace

import numpy as np

from einloom._backends.cpu.kernels.calling import ERROR_WORDS, KERNEL_NAME
from einloom._backends.cpu.kernels.code import I32, I64, PTR, Code, Val, module_text
from einloom._backends.cpu.kernels.generators import kernel_text
from einloom._backends.cpu.kernels.scheduler import Board, Job, TableEntry, scheduler_text
from einloom._backends.cpu.runtime import program, step_table
from einloom._backends.cpu.runtime.native import compile_object
from einloom._storage.allocation import aligned
from tests.support.arm_systems import detect, linux
from tests.support.jobs import UNWRITTEN, divert_runs

EMULATOR, LINKER = "qemu-aarch64", "aarch64-linux-gnu-gcc"
MISSING = [tool for tool in (EMULATOR, LINKER) if shutil.which(tool) is None]
# qemu's model for each of LLVM's names. Older ones lack the V1, and without SVE any use of that is caught.
MODELS = {name: name for name in ("cortex-a53", "cortex-a72", "neoverse-n1")} | {
    "neoverse-v1": "max,sve=off,sme=off,pauth=off"
}

_BASE = 1 << 37  # where the program maps the file, which starts with the job and the board
_BOARD = _BASE + aligned(8 * Job.WORDS)
_O_RDWR, _SEEK_END, _READ_WRITE, _SHARED_FIXED = 2, 2, 3, 0x11
_PRINT_AUXILIARY_VECTOR = r"""
#include <stdio.h>
#include <sys/auxv.h>
int main(void) {
    for (int entry = 0; entry < 64; entry++) printf("%lu\n", getauxval(entry));
}
"""


@cache
def emulated_system(cpu):
    """It answers `getauxval` as the C library does under qemu."""
    with tempfile.TemporaryDirectory() as folder:
        build = [LINKER, "-static", "-x", "c", "-o", f"{folder}/ask", "-"]
        subprocess.run(build, input=_PRINT_AUXILIARY_VECTOR, text=True, check=True)
        answers = subprocess.check_output([EMULATOR, "-cpu", MODELS[cpu], f"{folder}/ask"])
    return linux(dict(enumerate(map(int, answers.split()))))


@cache
def _scheduler(target):
    return compile_object(scheduler_text(target), target)


class Emulated:
    def __init__(self, cpu, folder):
        self._model, self._folder = MODELS[cpu], folder
        self._target = detect(emulated_system(cpu), cpu)
        self._numbers, self._programs = {}, {}
        (folder / "scheduler.o").write_bytes(_scheduler(self._target))

    def take_over(self, monkeypatch):
        monkeypatch.setenv("EINLOOM_THREADS", "2")
        monkeypatch.setattr(program, "host_target", lambda: self._target)
        monkeypatch.setattr(step_table, "load_kernels", lambda kernels, to: [self._load(each, to) for each in kernels])
        divert_runs(monkeypatch, self._run)

    def _write(self, name, text):
        (self._folder / f"{name}.o").write_bytes(compile_object(text, self._target))

    def _load(self, kernel, target):
        """A table holds the kernel's number in place of its address."""
        if (key := repr(kernel)) not in self._numbers:
            number = len(self._numbers) + 1
            self._write(number, kernel_text(kernel, target).replace(f"@{KERNEL_NAME}(", f"@kernel{number}("))
            self._numbers[key] = number
        return SimpleNamespace(addresses=[self._numbers[key]])

    def _program(self, numbers):
        if numbers not in self._programs:
            path = self._programs[numbers] = self._folder / f"program{len(self._programs)}"
            self._write("main", module_text([_main(self._target, numbers), _worker(self._target)]))
            objects = [f"{name}.o" for name in {"main", "scheduler", *filter(None, numbers)}]
            subprocess.run([LINKER, "-static", "-o", path, *objects, "-lm"], cwd=self._folder, check=True)
        return self._programs[numbers]

    def _run(self, workspace, steps, buffers):
        job, frame = np.array(workspace._job), np.array(workspace._frame)
        table, board = steps.entries.copy(), np.zeros(Board.WORDS, np.int64)
        scratch = np.full(steps.pool.threads * job[Job.SCRATCH_BYTES], UNWRITTEN, np.uint8)
        parts = [job, board, frame, table, steps._slots, scratch, *buffers.values()]
        starts = np.cumsum([0, *[aligned(part.nbytes) for part in parts]])
        _, _, job[Job.FRAME], job[Job.TABLE], slots, job[Job.SCRATCH], *addresses, _ = _BASE + starts
        frame[list(buffers)] = addresses
        table[table[:, TableEntry.FUNCTION] != 0, TableEntry.SLOTS] += slots - steps._slots.ctypes.data

        file = np.memmap(self._folder / "memory", np.uint8, "w+", shape=starts[-1])
        places = [file[start : start + part.nbytes] for start, part in zip(starts, parts)]
        for place, part in zip(places, parts):
            place[:] = part.reshape(-1).view(np.uint8)
        program = self._program(tuple(table[:, TableEntry.FUNCTION].tolist()))
        subprocess.run([EMULATOR, "-cpu", self._model, program, file.filename], check=True)
        workspace._frame[:ERROR_WORDS] = places[2].view(np.int64)[:ERROR_WORDS].tolist()
        for place, buffer in zip(places[6:], buffers.values()):
            if buffer.flags.writeable:
                buffer[:] = place


def _address(code, number):
    return code.index(number).convert("inttoptr", PTR)


def _main(target, numbers):
    code = Code(target, "main", [I32, PTR])
    zero, job = code.index(0), _address(code, _BASE)
    file = code.call("open", I64, 1, [code.load(code.offset(code.parameters[1], PTR, 1), PTR), code.index(_O_RDWR)])
    size = code.call("lseek", I64, 1, [file, zero, code.index(_SEEK_END)])
    code.call("mmap", PTR, 1, [job, size, code.index(_READ_WRITE), code.index(_SHARED_FIXED), file, zero])
    table = code.load(code.offset(job, I64, int(Job.TABLE)), PTR)
    for step, number in enumerate(numbers):
        if number:
            code.declarations[f"kernel{number}"] = f"declare void @kernel{number}()"
            code.store(Val(code, PTR, 1, f"@kernel{number}"), code.offset(table, I64, step * TableEntry.WORDS))
    code.call("pthread_create", I32, 1, [code.allocate(I64), zero, Val(code, PTR, 1, "@worker"), zero])
    code.run("run", [job, _address(code, _BOARD)])
    code.run("_exit", [zero])
    return code


def _worker(target):
    code = Code(target, "worker", [PTR])
    for _ in code.range(0, 1 << 62):
        code.run("serve", [_address(code, _BOARD), code.index(1)])
    return code
