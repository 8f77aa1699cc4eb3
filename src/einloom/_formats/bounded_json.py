"""JSON from someone else. Python's parser recurses in C, so the nesting is measured first."""

from __future__ import annotations

import json
import re
from typing import Any

import numpy as np

MAX_NESTING = 64
_NOT_A_BRACKET = re.compile(r'(?:"(?:[^"\\]++|\\.?)*+"?|[^"\[\]{}]++)++')
_NOT_A_MARK = re.compile(r'(?:"(?:[^"\\]++|\\.?)*+"?|[^"\[{,]++)++')


def check_size(text: str, most_values: int, most_containers: int) -> None:
    """Raises ValueError. The containers are the lists and objects."""
    if text.count(",") < most_values and text.count("[") + text.count("{") <= most_containers:
        return
    # What is left after so many is over a limit, whatever its strings hold.
    marks = _NOT_A_MARK.sub("", text, count=most_values + most_containers + 1)
    if marks.count(",") >= most_values or marks.count("[") + marks.count("{") > most_containers:
        raise ValueError(f"it has over {most_values:,} values, or over {most_containers:,} lists and objects")


def loads(text: str, max_nesting: int = MAX_NESTING) -> Any:
    """Raises ValueError."""
    if text.count("[") + text.count("{") > max_nesting:
        brackets = np.frombuffer(_NOT_A_BRACKET.sub("", text).encode(), np.int8)
        # In ASCII, opening brackets have the bit of 2 set and closing ones do not.
        if np.cumsum((brackets & 2) - 1, dtype=np.int32).max(initial=0) > max_nesting:
            raise ValueError(f"it is nested over {max_nesting} deep")
    return json.loads(text)
