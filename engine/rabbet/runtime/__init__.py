"""`jit`, the choice of a device, and running what the compiler has made."""
