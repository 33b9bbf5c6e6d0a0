"""Devices and processes, as `keras.device` and `keras.distribution` see them."""

from typing import Any

from keras.src.backend.common import global_state

from rabbet import distributed
from rabbet.runtime import devices
from rabbet_kernels import ranks

device_scope = devices.device
num_processes, process_id = distributed.size, distributed.rank

_ONLY_DATA_PARALLEL = (
    "Rabbet keeps a whole model on each device, so it has no `ModelParallel` and shards no tensor. "
    "Use `keras.distribution.DataParallel`."
)


def initialize(job_addresses: Any, num_processes: int | None, process_id: int | None) -> None:
    """The launcher has told MPI where the ranks are, so `job_addresses` is not needed."""
    distributed.initialize()
    rank, size = distributed.rank(), distributed.size()
    if num_processes not in (None, size) or process_id not in (None, rank):
        raise ValueError(
            f"This was to be process {process_id} of {num_processes}, but MPI makes it rank {rank} "
            f"of {size}. Start the job with mpiexec or srun, and give `initialize` no arguments."
        )


def list_devices(device_type: str | None = None) -> list[str]:
    """Those of one type, by default the type that Rabbet runs on. In a job, one for each rank."""
    names = devices.available()
    kind = (device_type or names[0][:3]).lower()
    found = [name for name in names if name.startswith(f"{kind}:")]
    return [f"{kind}:{i}" for i in range(num_processes())] if found and ranks.group else found


def get_device_count(device_type: str | None = None) -> int:
    return len(list_devices(device_type))


def chosen_distribution() -> Any:
    """The one that is set, unless it shards a model. Data adapters can follow any, so a refusal
    waits until a weight is made or a step is run."""
    # `get_global_attribute` makes an exception for an unset name, which shows in a small call.
    chosen = global_state.GLOBAL_STATE_TRACKER.__dict__.get("distribution")
    if chosen is not None and hasattr(chosen, "_layout_map"):
        raise ValueError(_ONLY_DATA_PARALLEL)
    return chosen


def distribute_tensor(tensor: Any, layout: Any) -> Any:
    """A rank already holds its part of a batch, and all of anything else."""
    if any(getattr(layout, "axes", ())[1:]):
        raise ValueError(_ONLY_DATA_PARALLEL)
    return tensor


def _to_backend_mesh(mesh: Any) -> Any:
    return mesh


def _to_backend_layout(layout: Any) -> Any:
    return layout
