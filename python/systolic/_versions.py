"""What differs in Python between the versions of PyTorch. `src/shim/versions.h` has what differs in C++."""

from types import ModuleType

import torch

_IS_OLDER = torch.__version__ < "2.13"  # It compares as a version.

# Older ones give a traced LSTM's last state an extra dimension.
TRACES_RNNS = not _IS_OLDER
TRACES_ATTENTION_BACKWARD = not _IS_OLDER


def register(device_module: ModuleType) -> None:
    """Does what newer ones do by themselves for a device with a name."""
    if _IS_OLDER:
        for kinds in (torch.profiler.ProfilerActivity, torch._C._autograd.DeviceType):
            kinds.TPU = kinds.PrivateUse1  # type: ignore[union-attr]
        # Until PyTorch has called this, torch.accelerator.synchronize() takes the device for unused, and returns.
        device_module._lazy_init = lambda: None  # type: ignore[attr-defined]
