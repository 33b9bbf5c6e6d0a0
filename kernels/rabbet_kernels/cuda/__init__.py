"""The CUDA executor: plans become graphs of generated kernels and cuBLAS products."""
