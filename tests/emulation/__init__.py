"""A GPU for machines that have none: an emulator for kernels, and stand-ins for CuPy and cuBLAS."""
