"""The samples of array functions."""

ARRAY_SAMPLES = {}
