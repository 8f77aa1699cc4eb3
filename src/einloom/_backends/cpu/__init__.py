"""The CPU back end: Python writes LLVM IR, and llvmlite compiles it."""
