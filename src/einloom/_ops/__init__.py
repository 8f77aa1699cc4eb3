"""Primitives and composites, a file per family. Their functions take and return IR values."""
