"""The interface of a device, and the code that the CPU and the GPU share."""
