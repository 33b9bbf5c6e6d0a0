"""Replaces softmax(QK')V and its gradient, however written, by kernels that keep no scores."""

from rabbet.compiler.passes.attention.replacement import fuse_attention

__all__ = ["fuse_attention"]
