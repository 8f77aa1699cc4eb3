"""Accelerators: which one a tensor lives on, and running programs there."""
