"""The device, as `torch.cuda` presents one. A process owns exactly one."""

import contextlib
import sys

import torch

from systolic import _C
from systolic._base.dynamo import is_tracing_whole_graph
from systolic._runtime import accelerator, selection, startup

DeviceLike = torch.device | str | int | None
_SYNC_DEBUG_MODES = ("default", "warn", "error")


def check_device(device: DeviceLike) -> None:
    """Raises ValueError unless `device` means this process's."""
    index = device
    if isinstance(device, str | torch.device):
        parsed = torch.device(device)
        if parsed.type != "tpu":
            raise ValueError(f"Expected a tpu device, but got: {device}")
        index = parsed.index
    if index is not None and (not isinstance(index, int) or (index > 0 and index != startup.adopt_local_rank())):
        raise ValueError(
            f"{device!r} is not this process's device. Each process owns one, tpu:0; start one process for each device"
        )


def is_available() -> bool:
    """True: without a TPU, the device runs on the host. See `runtime`."""
    if not accelerator.is_hidden or torch.compiler.is_dynamo_compiling():
        return True
    return sys._getframe(1).f_globals.get("__name__") not in accelerator.SEARCHING_MODULES


def runtime() -> selection.Name:
    """Where programs run: "tpu", "host" for this machine's CPU, or "cuda" for an NVIDIA GPU."""
    return startup.choice().kind


def init() -> None:
    """Starts the runtime, which otherwise starts at the first use."""
    startup.start()


def is_initialized() -> bool:
    """Whether the runtime has started, and can be used by this process."""
    return _C.is_started() and not _C.is_forked()


def device_count() -> int:
    """1: the devices of one process."""
    return 1


def current_device() -> int:
    """0: the index of this process's device."""
    return 0


def set_device(device: DeviceLike) -> None:
    """Accepts this process's device, and raises ValueError for any other."""
    check_device(device)
    accelerator.choose()


class device(contextlib.nullcontext[None]):  # noqa: N801
    """A context manager that selects a device, which can only be this process's."""

    def __init__(self, device: DeviceLike) -> None:
        super().__init__()
        if device is not None:
            set_device(device)


class device_of(device):  # noqa: N801
    """Selects the device of a tensor or storage. It has no effect for one that is elsewhere."""

    def __init__(self, obj: torch.Tensor | torch.UntypedStorage) -> None:
        super().__init__(obj.device if obj.device.type == "tpu" else None)


def synchronize(device: DeviceLike = None) -> None:
    """Launches all pending ops, waits for the device, and raises any error that it found."""
    check_device(device)
    if is_tracing_whole_graph() or _C.is_started():
        torch.accelerator.synchronize()


def set_sync_debug_mode(debug_mode: int | str) -> None:
    """Has each read that blocks, and each `Stream.synchronize`, "warn" (1) or raise an "error" (2), or not (0)."""
    if debug_mode not in (*_SYNC_DEBUG_MODES, 0, 1, 2):
        raise RuntimeError(f"debug_mode must be default, warn or error, or else 0, 1 or 2, but got {debug_mode!r}")
    _C.set_sync_debug_mode(_SYNC_DEBUG_MODES.index(debug_mode) if isinstance(debug_mode, str) else debug_mode)


def get_sync_debug_mode() -> int:
    """0, 1 or 2; see `set_sync_debug_mode`."""
    return _C.sync_debug_mode()


def can_device_access_peer(device: DeviceLike, peer_device: DeviceLike) -> bool:
    """False: both can only be this process's device, which as on CUDA is not its own peer."""
    check_device(device)
    check_device(peer_device)
    return False


def is_tf32_supported() -> bool:
    """False: quick float32 products are made in bfloat16."""
    return False


def is_bf16_supported(including_emulation: bool = True) -> bool:
    """True."""
    return True


def get_amp_supported_dtype() -> list[torch.dtype]:
    """The dtypes that `torch.autocast("tpu")` accepts: all of the device's."""
    floats = [torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.float4_e2m1fn_x2]
    complexes = [torch.complex32, torch.complex64, torch.complex128]
    float8s = [getattr(torch, f"float8_{name}") for name in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")]
    integers = [getattr(torch, f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]
    return [*floats, *float8s, *complexes, *integers, torch.bool]


def stats() -> dict[str, float]:
    """Counts since the start, described in docs/api.md. Waits for compiles under way, but launches nothing."""
    _C.settle()
    return _C.stats()
