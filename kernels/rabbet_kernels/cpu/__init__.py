"""The C executor: plans become tables of kernels, built by the system's compiler."""
