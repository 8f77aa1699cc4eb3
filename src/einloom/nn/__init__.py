"""The operations that neural networks are made of, with PyTorch's conventions."""

from einloom._tensor.spellings import suggest_names as _suggest_names
from einloom.nn._activations import dropout, gelu, log_sigmoid, relu, sigmoid, silu, softplus
from einloom.nn._attention import attention
from einloom.nn._convolution import conv1d, conv2d
from einloom.nn._normalising import cross_entropy, layer_norm, log_softmax, logsumexp, rms_norm, softmax
from einloom.nn._one_hot import one_hot
from einloom.nn._pooling import avg_pool2d, max_pool2d
from einloom.nn._recurrences import gated_delta_rule, short_conv
from einloom.nn._rope import rope

__all__ = [
    "attention",
    "avg_pool2d",
    "conv1d",
    "conv2d",
    "cross_entropy",
    "dropout",
    "gated_delta_rule",
    "gelu",
    "layer_norm",
    "log_sigmoid",
    "log_softmax",
    "logsumexp",
    "max_pool2d",
    "one_hot",
    "relu",
    "rms_norm",
    "rope",
    "short_conv",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
]

_suggest_names(__name__)
