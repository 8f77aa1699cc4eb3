"""From a graph to a plan: kernels, in stages, over one arena."""
