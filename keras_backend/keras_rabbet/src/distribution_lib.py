"""Devices, as `keras.device` and `keras.distribution` see them."""

from typing import Any, NoReturn

from rabbet import devices

device_scope = devices.device


def list_devices(device_type: str | None = None) -> list[str]:
    """Those of one type, by default the type that Rabbet runs on."""
    names = devices.available()
    kind = (device_type or names[0][:3]).lower()
    return [name for name in names if name.startswith(f"{kind}:")]


def get_device_count(device_type: str | None = None) -> int:
    return len(list_devices(device_type))


def num_processes() -> int:
    return 1


def process_id() -> int:
    return 0


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise ValueError("Rabbet trains on one device. Remove the calls to `keras.distribution`.")


initialize = distribute_tensor = _to_backend_mesh = _to_backend_layout = _refuse
