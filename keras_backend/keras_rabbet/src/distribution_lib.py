"""Devices, as `keras.device` and `keras.distribution` see them: one CPU, in one process."""

import contextlib
from typing import Any, NoReturn

_CPU = "cpu:0"


def device_scope(device_name: Any) -> contextlib.AbstractContextManager[None]:
    if str(device_name).lower() not in ("cpu", _CPU):
        raise ValueError(f"There is no device {device_name!r}. Rabbet runs on '{_CPU}'.")
    return contextlib.nullcontext()


def list_devices(device_type: str | None = None) -> list[str]:
    return [_CPU] if (device_type or "cpu").lower() == "cpu" else []


def get_device_count(device_type: str | None = None) -> int:
    return len(list_devices(device_type))


def num_processes() -> int:
    return 1


def process_id() -> int:
    return 0


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise ValueError("Rabbet trains on one device. Remove the calls to `keras.distribution`.")


initialize = distribute_tensor = _to_backend_mesh = _to_backend_layout = _refuse
