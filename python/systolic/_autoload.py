"""The `torch.backends` entry point. It only registers: it loads no plugin and starts no thread."""

import sys
import warnings

from systolic import _platform


def autoload() -> None:
    """Registers the device. An exception here would break `import torch`, so each becomes one warning."""
    try:
        choice = _platform.choose()
        if choice is not None:
            _check_torch()
            from systolic import _registration

            _registration.register(choice)
    except Exception as error:
        warnings.warn(f'Systolic did not register the device "tpu": {error}', RuntimeWarning, stacklevel=1)


def _check_torch() -> None:
    from systolic._build_info import TORCH_VERSION

    torch = sys.modules["torch"]
    installed = str(torch.__version__)
    if installed.split(".")[:2] != TORCH_VERSION.split(".")[:2]:
        raise RuntimeError(
            f"it was built for torch {TORCH_VERSION}, but torch {installed} is installed. Run "
            f"`pip install torch=={TORCH_VERSION}`, or rebuild Systolic from its source with "
            "`pip install --no-build-isolation .`"
        )
    taken = torch._C._get_privateuse1_backend_name()
    if taken != "privateuseone":
        raise RuntimeError(
            f'PyTorch has room for one outside backend, and "{taken}" came first. Uninstall that one, or set '
            "TORCH_TPU_PLATFORM=off"
        )
