"""What lowering gives a back end: a graph fused into kernels, and for each choice of layouts their steps."""

from __future__ import annotations

from collections.abc import Sequence

from einloom._compiler.lowering.access import Buffer, whole
from einloom._compiler.lowering.describing import describe
from einloom._compiler.lowering.fusion import Group
from einloom._compiler.lowering.layouts import LayoutChooser, Packing
from einloom._compiler.lowering.loop_weights import LoopWeights
from einloom._compiler.lowering.memory import share_memory
from einloom._compiler.lowering.nodes import Copy, Node, Repeat
from einloom._compiler.lowering.step_plan import Homes
from einloom._compiler.lowering.steps import Loop, Step
from einloom._ir.graph import Graph
from einloom._records import record


@record
class Fused:
    """Plans for different layouts of the inputs all start from here."""

    graph: Graph
    groups: list[Group]
    arguments: list[Buffer]
    constants: list[Buffer]
    ends: list[Buffer]  # the outputs, and then the last effect's token, if there is one
    layouts: LayoutChooser

    @property
    def inputs(self) -> list[Buffer]:
        return self.arguments + self.constants

    @property
    def outputs(self) -> list[Buffer]:
        return self.ends[: len(self.graph.outputs)]


def describe_steps(groups: Sequence[Group], packing: Packing, homes: Homes) -> list[Step]:
    """A step for each group. What the steps inside a loop share is entered in `homes`."""
    steps = []
    for group in groups:
        primitive = group.nodes[0].primitive
        if isinstance(primitive, Repeat):
            weights = LoopWeights(group, packing)
            steps += [*weights.steps, _loop_step(primitive, group, weights, homes)]
        else:
            steps.append(describe(group, packing))
    return steps


def _loop_step(loop: Repeat, group: Group, weights: LoopWeights, homes: Homes) -> Step:
    """Each iteration must leave its new state where the old one was. What did not land there is copied."""
    state, packing = loop.body.inputs, weights.packing
    successors = dict(zip(loop.body.outputs, state))
    steps = describe_steps(weights.body, packing, homes)
    steps = share_memory(steps, loop.body.outputs, dict.fromkeys(state), homes, successors)
    for new, old in successors.items():
        if homes.of(new) is not old and new.size != 0:
            copy = Node(Copy(), [whole(new, (new.size,))], [whole(old, (old.size,))])
            steps.append(describe(Group([copy], (new.size,), stored={old}), packing))
    sources = [*(read.source for read in group.nodes[0].reads), *weights.copies]
    used = list(dict.fromkeys(source for source in sources if isinstance(source, Buffer)))
    return Step(Loop(loop.count, steps, loop.gate), used, set(used), state)
