"""A trace bakes in the Python values that it read. Guards say whether they still hold."""
