"""What the commands that use the device begin with."""

import warnings

from systolic import _autoload
from systolic._runtime import selection


def register() -> selection.Choice:
    """Imports torch. If that leaves it without the device, raises RuntimeError in the place of the usual warning."""
    choice = selection.choose()
    if choice is None:
        raise RuntimeError(
            'the device "tpu" is not registered, because TORCH_TPU_PLATFORM is off or this machine has a CUDA GPU and '
            "no TPU. Set TORCH_TPU_PLATFORM to host or cuda"
        )
    warnings.filterwarnings("ignore", _autoload.WARNING)
    import torch

    if not hasattr(torch, "tpu"):
        _autoload.register(choice)
    return choice
