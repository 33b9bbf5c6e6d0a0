"""Linear algebra, special functions and random draws, which are built on the transforms."""
