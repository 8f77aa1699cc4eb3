"""The samples of elementwise functions."""

ELEMENTWISE_SAMPLES = {}
