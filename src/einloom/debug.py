"""Looking inside traced and compiled functions."""

from einloom._transforms.printing import debug_print as print

__all__ = ["print"]
