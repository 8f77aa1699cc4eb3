"""The front end: `Tensor`, named-axis alignment and the array functions."""

# Tensor's methods and the array functions need each other; this module settles the order.
from einloom._tensor import tensor as tensor
