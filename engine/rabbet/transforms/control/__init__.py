"""Branches and loops. Eagerly they are Python's own; traced, they are nodes with sub-graphs."""
