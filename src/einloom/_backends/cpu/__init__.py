"""The CPU: `kernels` writes LLVM IR for the steps of a plan, and `runtime` compiles it and runs it on threads."""
