"""Running a plan: loading its kernels, packing its weights, its memory and the worker threads."""
