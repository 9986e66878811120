"""The `torch.backends` entry point. It only registers: it loads no plugin and starts no thread."""

import sys
import warnings

from systolic import _shims, _torch_tpu
from systolic._runtime import selection

WARNING = 'Systolic did not register the device "tpu"'


def autoload() -> None:
    """Registers the device. An exception here would break `import torch`, so each becomes one warning."""
    try:
        choice = selection.choose()
        if choice is not None:
            register(choice)
    except Exception as error:
        warnings.warn(f"{WARNING}: {error}", RuntimeWarning, stacklevel=1)


def register(choice: selection.Choice) -> None:
    """Raises RuntimeError, with the fix, if this installation cannot."""
    _check_rival(choice)
    _shims.select()
    _check_backend_is_free()
    from systolic import _registration

    _registration.register(choice)
    _torch_tpu.install()


def _check_rival(choice: selection.Choice) -> None:
    # TorchTPU registers only where there is a TPU, and whichever of the two came second would fail.
    if choice.kind == "tpu" and _torch_tpu.real_spec():
        raise RuntimeError(
            "TorchTPU is installed as well, and provides the same device. To use Systolic, run `pip uninstall "
            "torch-tpu`. To use TorchTPU without this warning, set TORCH_TPU_PLATFORM=off"
        )


def _check_backend_is_free() -> None:
    taken = sys.modules["torch"]._C._get_privateuse1_backend_name()
    if taken != "privateuseone":
        raise RuntimeError(
            f'PyTorch has room for one outside backend, and "{taken}" came first. Uninstall that one, or set '
            "TORCH_TPU_PLATFORM=off"
        )
