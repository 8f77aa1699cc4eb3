"""Generating: from a network that predicts one token to whole answers, with the KV cache and sampling."""
