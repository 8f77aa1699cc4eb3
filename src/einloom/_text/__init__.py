"""Between text and token ids: tokenizers, chat templates, prompts, detokenising and stop strings."""
