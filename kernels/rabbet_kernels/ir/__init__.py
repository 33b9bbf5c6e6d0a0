"""The types of a plan, which the compiler writes and a device reads."""
