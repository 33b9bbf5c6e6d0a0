"""The building blocks of neural networks. Kernels and gates are laid out as in Keras."""

from rabbet.nn.activations import gelu, log_softmax, logsumexp, relu, sigmoid, softmax, softplus
from rabbet.nn.attention import attention
from rabbet.nn.convolution import conv, conv_transpose, depthwise_conv
from rabbet.nn.labels import cross_entropy, embedding, one_hot, sparse_cross_entropy
from rabbet.nn.norms import batch_norm, group_norm, layer_norm, moments, rms_norm
from rabbet.nn.pooling import average_pool, max_pool
from rabbet.nn.recurrent import gru, lstm
from rabbet.nn.sequences import length_mask, sequence_last, sequence_mask, sequence_reverse

__all__ = [
    "attention",
    "average_pool",
    "batch_norm",
    "conv",
    "conv_transpose",
    "cross_entropy",
    "depthwise_conv",
    "embedding",
    "gelu",
    "group_norm",
    "gru",
    "layer_norm",
    "length_mask",
    "log_softmax",
    "logsumexp",
    "lstm",
    "max_pool",
    "moments",
    "one_hot",
    "relu",
    "rms_norm",
    "sequence_last",
    "sequence_mask",
    "sequence_reverse",
    "sigmoid",
    "softmax",
    "softplus",
    "sparse_cross_entropy",
]
