"""The memory of a native run, for tests that run it somewhere else."""

import numpy as np

from einloom._backends.cpu.kernels.calling import ERROR_WORDS
from einloom._backends.cpu.runtime.program import CpuCall
from einloom._backends.cpu.runtime.workspace import Workspace
from einloom._ir.extents import evaluate

UNWRITTEN = 0xFF  # NaN in every float format


def divert_runs(monkeypatch, run):
    """`run(workspace, steps, buffers)` takes the place of the native call, and leaves its results in `buffers`.

    These map each word of the frame that is an address to bytes, which are read-only unless a kernel may write them.
    """

    def diverted(workspace, owner):
        if isinstance(owner, CpuCall):
            steps, held, overwritten = owner.variant.table, owner._held, owner.variant.overwritten
        else:
            (steps, *held), overwritten = owner, []
        buffers = {ERROR_WORDS + i: data.array.reshape(-1).view(np.uint8) for i, data in enumerate(held)}
        for position in set(range(len(steps.plan.inputs))) - set(overwritten):
            buffers[ERROR_WORDS + position].flags.writeable = False
        for word, sizes in enumerate(steps.plan.slot_sizes, steps.first_slot):
            size = max(evaluate(size, workspace.sizing.binding) for size in sizes)
            buffers[word] = np.full(size, UNWRITTEN, np.uint8)
        workspace._frame[0] = 0
        run(workspace, steps, buffers)
        if workspace._frame[0]:
            raise workspace._failure()

    monkeypatch.setattr(Workspace, "run", diverted)
