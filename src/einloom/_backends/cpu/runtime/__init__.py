"""Running plans: threads, the kernel cache, and executables."""
