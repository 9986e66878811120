"""What the commands that use the device begin with."""

import importlib.util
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
    if not importlib.util.find_spec("torch"):
        raise RuntimeError("torch is not installed. Run `pip install 'torch<2.16'`")
    warnings.filterwarnings("ignore", _autoload.WARNING)
    import torch

    if not hasattr(torch, "tpu"):
        _autoload.register(choice)
    return choice
