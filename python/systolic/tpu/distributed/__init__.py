"""`torch.tpu.distributed`: jobs of several processes, each with one device."""

import os

from systolic import _hardware, _runtime

__all__ = ["set_tpu_launch_env"]


def set_tpu_launch_env(*, nnodes: int | None = None, nproc_per_node: int | None = None) -> None:
    """Fills in the variables that a job's processes must agree on. Call it on each host, before starting them.

    No device is opened, and no variable that has a value is changed. After a ValueError, none is.
    """
    from systolic import _slices

    on_tpu = _runtime.choice().kind == "tpu"
    tpus = [tpu for tpu in _hardware.find_tpus() if tpu.node] if on_tpu else []
    if on_tpu and not tpus:
        raise ValueError("No TPU device was found in /dev/vfio. TORCH_TPU_PLATFORM=host runs the job on the CPU")
    os.environ.update(_slices.missing_variables(os.environ, tpus, nnodes, nproc_per_node))
