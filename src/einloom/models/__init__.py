"""Published checkpoints, run through einloom's own compiler."""

from einloom.models._load import load

__all__ = ["load"]
