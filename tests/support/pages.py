"""The engine's two primitives, called on plain arrays."""

from einloom._selftest.samples.pages import apply, paged_attention, random_pages, write_pages

__all__ = ["apply", "paged_attention", "random_pages", "write_pages"]
