"""NVIDIA GPUs: `kernels` writes CUDA C and cuBLAS calls for the steps of a plan, and `runtime` launches them."""
