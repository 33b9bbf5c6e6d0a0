"""Keras's conventions for values and settings, which the rest of the plug-in shares."""
