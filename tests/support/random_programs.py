"""Random programs, and how often each kind of step is drawn."""

from tests.support.basic_steps import BasicSteps
from tests.support.function_steps import FunctionSteps
from tests.support.structured_steps import StructuredSteps


class RandomProgram(BasicSteps, FunctionSteps, StructuredSteps):
    steps = (
        *("arithmetic", "unary", "transpose", "smooth", "choose", "discrete", "cast", "positions", "reduce", "reduce"),
        *("normalise", "cut", "cut", "reshape", "reshape", "broadcast", "join", "split", "pad", "gather", "scatter"),
        *("window", "cumsum", "top", "contract", "contract"),
        *("transcendental", "rounding", "narrow", "narrow", "multiply_along", "rearrange", "search"),
        *("subscript", "update", "update", "update_where", "branch", "loop", "pool", "convolve"),
    )
    wrapping_steps = (
        *("wrap", "wrap", "wrap", "wrap_along", "wrap_along", "widen", "widen", "widen"),
        *("transpose", "cut", "reshape", "pad", "gather", "top", "rearrange", "search", "update", "branch", "loop"),
    )
