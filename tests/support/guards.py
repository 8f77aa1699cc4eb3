"""Run kernels with an inaccessible page beside every argument, result, intermediate result and the scratch memory."""

import numpy as np

from einloom._backends.cpu.kernels.scheduler import Job
from einloom._compiler import pipeline
from einloom._compiler.lowering.memory import assign_slots
from tests.support.compiled import fenced
from tests.support.jobs import UNWRITTEN, divert_runs


def guard_every_buffer(monkeypatch, at_end):
    def own_slots(steps, homes, outside):
        buffers = list(assign_slots(steps, homes, outside)[0])
        return {buffer: slot for slot, buffer in enumerate(buffers)}, [{buffer.nbytes} for buffer in buffers]

    def run(workspace, _, buffers):
        frame, job = workspace._frame, workspace._job
        copies = {word: fenced(buffer, at_end, buffer.flags.writeable) for word, buffer in buffers.items()}
        scratch = fenced(np.full(job[Job.SCRATCH_BYTES], UNWRITTEN, np.uint8), at_end, writeable=True)
        for word, copy in copies.items():
            frame[word] = copy.ctypes.data
        job[Job.SCRATCH] = scratch.ctypes.data
        workspace._pool.run(workspace._job_address, parallel=False)  # one thread, but every task
        for word, buffer in buffers.items():
            if buffer.flags.writeable:
                buffer[:] = copies[word]

    monkeypatch.setattr(pipeline, "assign_slots", own_slots)
    divert_runs(monkeypatch, run)
