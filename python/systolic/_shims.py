"""The module `systolic._C` is built once for each minor version of torch, since PyTorch's C++ interface changes."""

import sys
from pathlib import Path

import systolic

NATIVE = Path(__file__).with_name("_native")
CORE = NATIVE / "libsystolic.so"
WORKER = NATIVE / "systolic-check-worker"


def select() -> None:
    """Lets `systolic._C` be imported. Raises RuntimeError, with the fix, if there is none for the imported torch."""
    installed = str(sys.modules["torch"].__version__)
    folder = NATIVE / ("torch-" + ".".join(installed.split(".")[:2]))
    if not folder.is_dir():
        raise RuntimeError(_describe_mismatch(installed))
    if str(folder) not in systolic.__path__:
        systolic.__path__.append(str(folder))


def _describe_mismatch(installed: str) -> str:
    built = sorted(each.name.removeprefix("torch-") for each in NATIVE.glob("torch-*"))
    if not built:
        return f"{NATIVE.parent} has not been built. Run `make build` in its checkout, or `pip install .`"
    return (
        f"Systolic was built for torch {', '.join(built)}, but torch {installed} is installed. Run "
        f"`pip install 'torch=={built[-1]}.*'`. A build from Systolic's source serves any torch from 2.11 to 2.15"
    )
