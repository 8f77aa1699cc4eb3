"""Training language models: on examples, on preferences and on rewards."""
