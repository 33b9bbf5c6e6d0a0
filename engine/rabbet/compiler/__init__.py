"""From a graph to a plan: simplify, lower and fuse, place results, then lay out the arena."""
