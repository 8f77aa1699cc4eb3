"""The samples of control functions."""

CONTROL_SAMPLES = {}
