"""The nodes and the kernels that recurrences become."""

from __future__ import annotations

from collections.abc import Sequence

from einloom._compiler.lowering.access import Access, fresh, whole
from einloom._compiler.lowering.nodes import Node, RegionWriter
from einloom._compiler.lowering.recurrence_kernels import DeltaRuleKernel, RecurrenceKernel, ShortConvKernel, SlotRefs
from einloom._compiler.lowering.steps import StepArguments
from einloom._control.delta_rule import DeltaRuleGradient
from einloom._control.slot_recurrences import RecurrenceInSlots, ShortConvInSlots
from einloom._ir.extents import product, upper_bound
from einloom._ir.value import Value
from einloom._ops.recurrence import DeltaOperands, Recurrence


def add_recurrence(
    writer: RegionWriter, primitive: Recurrence, operands: list[Access], values: Sequence[Value]
) -> list[Access]:
    if not isinstance(primitive, RecurrenceInSlots):
        results = [fresh(value.dtype, value.shape) for value in values]
        writer.add(primitive, list(map(writer.stored, operands)), *results)
        return results

    store, loads, saves, *own = operands
    if isinstance(primitive, ShortConvInSlots):
        matrices = [writer.reshaped(operand, (operand.shape[0], product(operand.shape[1:]))) for operand in own]
        own = [writer.stored(matrix, narrower=True) for matrix in matrices]
    else:
        own = list(map(writer.stored, own))
    output = fresh(values[0].dtype, values[0].shape)
    updated = writer.copy(store)  # which is dropped if the store dies here
    writer.add(primitive, [updated, writer.stored(loads), writer.stored(saves), *own], output, updated)
    return [output, updated]


def recurrence_kernel(primitive: Recurrence, node: Node, arguments: StepArguments) -> RecurrenceKernel:
    if isinstance(primitive, DeltaRuleGradient):
        *operands, cotangent = node.reads
        kernel = _delta_rule_kernel(operands, cotangent, arguments)
        return kernel._replace(gradients=DeltaOperands(*map(arguments.ref, node.writes)))
    output = node.writes[0]
    if not isinstance(primitive, RecurrenceInSlots):
        return _delta_rule_kernel(node.reads, output, arguments)

    store, loads, saves, *own = node.reads
    in_slots = SlotRefs(arguments.size(store.shape[0]), *map(arguments.ref, (store, loads, saves)))
    if not isinstance(primitive, ShortConvInSlots):
        return _delta_rule_kernel(own, output, arguments)._replace(in_slots=in_slots)
    weight, x = own
    return ShortConvKernel(
        tokens=arguments.size(x.shape[0]),
        channels=arguments.size(x.shape[1]),
        taps=upper_bound(weight.shape[0]),
        weight=arguments.ref(weight),
        x=arguments.ref(x),
        output=arguments.ref(whole(output.buffer, x.shape)),
        in_slots=in_slots,
    )


def _delta_rule_kernel(operands: Sequence[Access], output: Access, arguments: StepArguments) -> DeltaRuleKernel:
    tokens, *heads, value_dim = arguments.sizes(output.shape)
    return DeltaRuleKernel(
        tokens=tokens,
        heads=tuple(heads),
        dim=arguments.size(DeltaOperands(*operands).q.shape[-1]),
        value_dim=value_dim,
        operands=DeltaOperands(*map(arguments.ref, operands)),
        output=arguments.ref(output),
        in_slots=None,
        gradients=None,
    )
