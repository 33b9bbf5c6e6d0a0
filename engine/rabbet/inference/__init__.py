"""Finding which sizes of a function's results are fixed, when some of its inputs' are unknown."""
