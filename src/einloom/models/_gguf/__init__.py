"""A model as a GGUF file that llama.cpp runs. `export.py` is the way in."""
