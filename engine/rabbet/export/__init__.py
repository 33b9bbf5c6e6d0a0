"""Writing a function in a format that runs without Rabbet."""
