"""The one table of operations for every back end, and operands for the kernels. The tests use both too."""
