"""The code that computes: NumPy reference kernels, and devices that run whole plans.

Everything here is internal to Rabbet and may change in any release.
"""
