"""Apple GPUs: an optimised graph as MLX operations."""
