"""Optimisers and learning-rate schedules, as pure functions over trees of tensors."""

from einloom._optim import adamw, sgd, warmup_cosine

__all__ = ["adamw", "sgd", "warmup_cosine"]
