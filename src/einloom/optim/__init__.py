"""Optimisers and learning-rate schedules, as pure functions over trees of tensors."""

from einloom.optim._optimizers import adamw, sgd, warmup_cosine

__all__ = ["adamw", "sgd", "warmup_cosine"]
