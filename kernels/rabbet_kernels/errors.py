"""The errors that kernels and devices raise."""


class BoundsError(IndexError, ValueError):
    """An index, id or label is outside its range."""


class DeviceError(RuntimeError):
    """A device cannot build its kernels on this machine."""
