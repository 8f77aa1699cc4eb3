"""The front end: `Tensor`, named-axis alignment and the array functions."""
