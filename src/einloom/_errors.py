"""The exceptions that einloom raises, and the source locations that they quote."""

from __future__ import annotations

import os
import sys
import warnings
from types import FrameType

_PACKAGE = os.path.dirname(__file__) + os.sep
# The built-in families are written like a user's, so their lines are worth quoting too.
_FAMILIES = os.path.join(_PACKAGE, "models", "_families", "")

Location = tuple[str, int]


def caller_location() -> Location | None:
    """The innermost line on the call stack that is not the library's own machinery."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        path = frame.f_code.co_filename
        # Generated code, such as a dataclass's __init__, has no file but that of its module.
        owner = str(frame.f_globals.get("__file__")) if path == "<string>" else path
        if not owner.startswith(_PACKAGE) or path.startswith(_FAMILIES):
            return path, frame.f_lineno
        frame = frame.f_back
    return None


def outermost_library_frame() -> FrameType:
    """That of the call by which the code that is running now entered einloom."""
    frame = sys._getframe()
    while frame.f_back is not None and frame.f_back.f_code.co_filename.startswith(_PACKAGE):
        frame = frame.f_back
    return frame


def warn(message: str) -> None:
    """Warn at the line that called into einloom."""
    frame, level = sys._getframe(), 1
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


def located(message: str, location: Location | None) -> str:
    if location is None:
        return message
    return f"{message}\n  at {os.path.basename(location[0])}:{location[1]}"


class Error(Exception):
    """The base of every error that einloom raises."""


class ShapeError(Error, ValueError):
    """Shapes or axis names do not fit an operation."""


class TraceError(Error):
    """Python asked a traced value for something that is only known at run time."""


class DifferentiationError(Error):
    """An operation has no derivative, or no transpose."""


class DeviceError(Error):
    """A device is absent or cannot run a program."""


class ShardingError(Error):
    """A computation cannot be split as requested."""


class CheckpointError(Error):
    """A checkpoint or saved file is missing, damaged or unsupported."""


class DataError(Error):
    """A prompt or a data file cannot be used."""


# The rest are private: users catch them as el.Error or as the built-in exception that they also are.


class ArgumentError(Error, ValueError):
    """An argument has an unusable value."""


class DTypeError(Error, TypeError):
    """An argument has an unusable type or dtype."""


class OutOfRangeError(Error, IndexError):
    """An index lies outside its axis."""


class NotFiniteError(Error, FloatingPointError):
    """A computation gave NaN or infinity where a number is needed."""


class AllocationError(Error, MemoryError):
    """A tensor does not fit in memory."""


class DonatedError(Error, RuntimeError):
    """A tensor was used after it was donated."""
