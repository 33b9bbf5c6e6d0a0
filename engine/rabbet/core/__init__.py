"""Tensors, primitives, graphs, traces and the storage of variables: what all else is built on."""
