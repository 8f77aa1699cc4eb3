"""Fine-tuning: data, the compiled step, the loop and its checkpoints."""
