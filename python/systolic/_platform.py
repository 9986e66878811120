"""Choosing a runtime, and finding its PJRT plugin.

`import torch` runs `choose`, so that loads no plugin, opens no device and imports nothing heavy.
"""

import importlib.util
import os
import sys
from pathlib import Path
from typing import Literal, NamedTuple

from systolic import _env, _hardware

_PLATFORMS = ("auto", "tpu", "host", "off")


class Choice(NamedTuple):
    """Which runtime serves the device "tpu", and why, as a phrase for messages."""

    kind: Literal["tpu", "host"]
    reason: str


def choose() -> Choice | None:
    """The runtime for this process, or None to leave the device unregistered."""
    value = _env.text("TORCH_TPU_PLATFORM") or "auto"
    platform = value.lower()
    if platform not in _PLATFORMS:
        raise ValueError(f"TORCH_TPU_PLATFORM must be one of {', '.join(_PLATFORMS)}, but got {value!r}")
    if platform == "off":
        return None
    if platform == "tpu":
        return Choice("tpu", "TORCH_TPU_PLATFORM is tpu")
    if platform == "host":
        return Choice("host", "TORCH_TPU_PLATFORM is host")
    if tpus := _hardware.find_tpus():
        return Choice("tpu", f"this machine has a {tpus[0].name}")
    return None if _torch_has_gpu(_hardware.ROOT) else Choice("host", "no TPU was found")


def plugin_path(choice: Choice) -> str:
    """The plugin file for the chosen runtime. Raises RuntimeError, with the fix, if there is none."""
    if choice.kind == "tpu":
        return _named_plugin() or _packaged_libtpu(f"The TPU runtime was chosen because {choice.reason}, but libtpu")
    # Importing jax or libtpu points the variable at libtpu, which cannot run programs without a TPU.
    if not _names_libtpu() and (named := _named_plugin()):
        return named
    if packaged := _package_file("xla_plugins", "xla_cpu_pjrt/xla_cpu_pjrt.so"):
        return packaged
    raise RuntimeError("The host runtime needs OpenXLA's CPU plugin. Install it: pip install xla-cpu-pjrt")


def libtpu_path() -> str:
    """The libtpu that compiles offline. Raises RuntimeError, with the fix, if there is none."""
    named = _named_plugin() if _names_libtpu() else None
    return named or _packaged_libtpu("Compiling for a TPU needs libtpu, which")


def _torch_has_gpu(root: Path) -> bool:
    # Asking torch.cuda would start the driver, after which a forked child can no longer use it.
    if getattr(sys.modules.get("torch.version"), "cuda", None) is None:
        return False
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None and visible.strip()[:1] in ("", "-"):
        return False
    devices = root / "dev"
    # Under WSL the GPU is behind /dev/dxg.
    return any(devices.glob("nvidia[0-9]*")) or (
        (devices / "dxg").exists() and (root / "usr/lib/wsl/lib/libcuda.so.1").exists()
    )


def _names_libtpu() -> bool:
    return Path(_env.text("TPU_LIBRARY_PATH") or "").name.startswith("libtpu")


def _named_plugin() -> str | None:
    value = _env.text("TPU_LIBRARY_PATH")
    if value is None:
        return None
    path = Path(os.path.expanduser(value))  # noqa: PTH111 - Path's own raises for an unknown user
    if not os.path.isfile(path):  # noqa: PTH113 - Path's own raises for a directory that is closed to us
        raise RuntimeError(f"TPU_LIBRARY_PATH is {value}, which is not a file. Point it at a PJRT plugin, or unset it.")
    return str(path.absolute())


def _packaged_libtpu(subject: str) -> str:
    if packaged := _package_file("libtpu", "libtpu.so"):
        return packaged
    raise RuntimeError(f"{subject} is not installed. Install it: pip install 'systolic[tpu]'")


def _package_file(package: str, name: str) -> str | None:
    """Finds a file without importing its package, which would print, and change the environment."""
    spec = importlib.util.find_spec(package)
    directories = (spec and spec.submodule_search_locations) or ()
    return next((str(path) for directory in directories if (path := Path(directory, name)).is_file()), None)
