"""Functions of functions: gradients, branches and loops, mapping and recomputation."""
