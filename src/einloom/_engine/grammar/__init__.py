"""Holding an answer to a JSON Schema, a regular expression or a tool call, through llguidance.

Every answer imports these three classes, so they import the rest only once an answer is constrained.
"""

from einloom._engine.grammar.call_watch import CallWatch
from einloom._engine.grammar.constraint import Constraint
from einloom._engine.grammar.grammars import Grammars

__all__ = ["CallWatch", "Constraint", "Grammars"]
