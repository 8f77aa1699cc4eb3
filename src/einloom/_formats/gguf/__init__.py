"""GGUF files, presented as the Hugging Face checkpoints that they were made from."""
