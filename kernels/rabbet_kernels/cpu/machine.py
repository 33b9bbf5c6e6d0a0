"""The cores that this process may use, and their caches."""

import contextlib
import math
import os
from pathlib import Path


def allowed_cores() -> set[int]:
    has_affinity = hasattr(os, "sched_getaffinity")
    return os.sched_getaffinity(0) if has_affinity else set(range(os.cpu_count() or 1))


def usable_cores() -> int:
    """The cores that this process may run on, within its container's CPU quota."""
    cores = len(allowed_cores())
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):  # No such cgroup version, or no quota.
            text = " ".join(Path("/sys/fs/cgroup", name).read_text() for name in files)
            quota, period = map(int, text.split())
            if quota > 0:
                cores = min(cores, math.ceil(quota / period))
    return cores


def cache_bytes(level: int, cpus: Path = Path("/sys/devices/system/cpu")) -> int | None:
    """The size of a core's data cache at that level, if the system tells."""
    for folder in sorted(cpus.glob(f"cpu{min(allowed_cores())}/cache/index*")):
        with contextlib.suppress(OSError, ValueError):
            own, kind, size = ((folder / name).read_text() for name in ("level", "type", "size"))
            if int(own) == level and kind.strip() != "Instruction":
                return int(size.strip().removesuffix("K")) << 10
    return None


def thread_count(sharers: int = 1) -> int:
    """For one of `sharers` processes that run on the same cores."""
    setting = os.environ.get("RABBET_NUM_THREADS", "").strip()
    if not setting:
        return max(usable_cores() // sharers, 1)
    if not setting.isdecimal() or int(setting) < 1:
        raise ValueError(f"RABBET_NUM_THREADS must be a whole number from 1 up, not {setting!r}.")
    return int(setting)
