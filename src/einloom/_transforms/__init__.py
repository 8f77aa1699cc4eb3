"""Function transforms, and the API for whole programs."""
