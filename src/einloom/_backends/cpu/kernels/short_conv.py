"""The short convolution over slots. A unit of work takes a block of channels through all the tokens."""

from __future__ import annotations

from einloom._backends.cpu.kernels.calling import Demand, KernelCode, Resolve, scratch_bytes
from einloom._backends.cpu.kernels.code import Index, Val, fitting, is_static, smaller
from einloom._backends.cpu.kernels.elements import IN_REGISTER, widened
from einloom._backends.cpu.kernels.functions import fma
from einloom._backends.cpu.kernels.slot_states import SlotStates, StatePart
from einloom._backends.cpu.kernels.tiles import Matrix
from einloom._backends.cpu.target import Target
from einloom._compiler.lowering.recurrence_kernels import ShortConvKernel
from einloom._integers import ceil_div

_BLOCK = 512  # channels
_TOKENS_AHEAD = 4  # whose rows are fetched


def demand(kernel: ShortConvKernel, target: Target, size: Resolve) -> Demand:
    tokens, channels, dtype = size(kernel.tokens), size(kernel.channels), kernel.output.dtype
    scratch = scratch_bytes(dtype, kernel.taps * _BLOCK, (kernel.taps - 1) * channels)
    # The added tokens stand for reading the weights and a slot.
    cost = (tokens + 8) * kernel.taps * 2 * channels // target.lanes(dtype)
    return Demand(ceil_div(channels, _BLOCK), cost, scratch)


def generate(code: KernelCode, kernel: ShortConvKernel) -> None:
    tokens, channels = code.sizes([kernel.tokens, kernel.channels])
    dtype, past = kernel.output.dtype, kernel.taps - 1
    weight, x, output = (
        Matrix(code.pointer(ref), *code.sizes(ref.strides)) for ref in (kernel.weight, kernel.x, kernel.output)
    )
    factors = Matrix(code.scratch(dtype, kernel.taps * _BLOCK), _BLOCK, 1)
    unsaved, states = code.scratch(dtype, past * channels), SlotStates(code, tokens, kernel.in_slots)
    widths = fitting([code.target.lanes(dtype), 1], channels)

    for (block,) in code.own_units([ceil_div(channels, _BLOCK)]):
        side = block * _BLOCK
        count = smaller(channels - side, _BLOCK)
        for channel, width in code.spans(count, widths):
            for tap, of_tap in enumerate(_taps(weight.at(0, side + channel), kernel.taps, width)):
                factors.at(tap, channel).start.store(widened(of_tap, dtype))

        def clear(count: Index = count) -> None:
            for channel, width in code.spans(count, widths):
                for row in range(past):
                    unsaved.at(row * channels + channel).store(code.constant(0, IN_REGISTER[dtype], width))

        part = StatePart(side, unsaved, clear)
        for run in states.runs():
            for token, before, after in states.walk(run, states.before(run[0], part), part):
                for channel, width in code.spans(count, widths):
                    for matrix in (x, output):
                        matrix.at(token + _TOKENS_AHEAD, side + channel).start.prefetch(level=2)
                    window = [before.at(row * channels + channel).load(width) for row in range(past)]
                    window.append(widened(x.at(token, side + channel).start.load(width, x.column_stride), dtype))
                    total = window[0] * factors.at(0, channel).start.load(width)
                    for row, later in enumerate(window[1:]):
                        total = fma(later, factors.at(row + 1, channel).start.load(width), total)
                        after.at(row * channels + channel).store(later)
                    output.at(token, side + channel).start.store(total)


def _taps(weight: Matrix, taps: int, width: int) -> list[Val]:
    """A vector of channels for each. In a checkpoint the taps of a channel are neighbours."""
    if is_static(weight.row_stride, 1) and is_static(weight.column_stride, taps):
        together = weight.start.load(taps * width)
        return [together.shuffle(range(tap, taps * width, taps)) for tap in range(taps)]
    return [weight.at(tap).start.load(width, weight.column_stride) for tap in range(taps)]
