"""From a graph to a plan: kernels, in waves, over one arena."""
