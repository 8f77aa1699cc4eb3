"""Primitives that hold a graph or a user's rule. Their rules call the passes, so they sit above them."""
