"""A graph as MLX operations."""
