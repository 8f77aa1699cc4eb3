"""CUDA C for each kind of kernel, and the cuBLAS calls for products."""
