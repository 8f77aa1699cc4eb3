"""NVIDIA GPUs, through the CUDA driver, NVRTC and cuBLAS."""
