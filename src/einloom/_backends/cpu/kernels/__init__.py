"""The generators, which write each kernel and the native scheduler as LLVM IR."""
