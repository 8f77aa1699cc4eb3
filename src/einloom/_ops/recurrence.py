"""What the operations that carry a state from token to token have in common."""

from einloom._ir.primitive import Composite


class Recurrence(Composite):
    """One that has a kernel on the CPU. Other devices run its decomposition."""
