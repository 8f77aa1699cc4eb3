"""The samples of indexing functions."""

INDEXING_SAMPLES = {}
