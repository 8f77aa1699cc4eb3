"""Turning a network that predicts one token into text: the KV cache, sampling and detokenising."""
