"""Looking inside traced and compiled functions."""

from einloom._transforms.nan_checks import check_nans
from einloom._transforms.printing import debug_print as print

__all__ = ["check_nans", "print"]
