"""Rewrites from a graph to a faster graph with the same results."""
