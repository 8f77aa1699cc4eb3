"""Each of llama.cpp's architectures that einloom reads and writes, described once for both directions."""
