"""Running a plan on a GPU, through the CUDA driver, NVRTC and cuBLAS."""
