"""The device's memory statistics and its limit, under the names of `torch.cuda.memory`."""

from collections import OrderedDict
from typing import Any

from torch.accelerator import memory as _accelerator_memory

from systolic import _C
from systolic._base import units
from systolic._runtime import accelerator, startup
from systolic.tpu import _absent
from systolic.tpu._device import DeviceLike, check_device

_FIGURES = ("current", "peak", "allocated", "freed")
_fraction = 1.0
# The limit from before the first fraction was set.
_whole: int | None = None


def _select(device: DeviceLike) -> None:
    check_device(device)
    accelerator.choose()


def memory_stats(device: DeviceLike = None) -> OrderedDict[str, Any]:
    """Those of `torch.accelerator`, and "padding_bytes.all.current": the allocated bytes that hold no data."""
    _select(device)
    stats = _accelerator_memory.memory_stats()
    if stats:
        stats["padding_bytes.all.current"] = stats["allocated_bytes.all.current"] - stats["requested_bytes.all.current"]
    return stats


def memory_stats_as_nested_dict(device: DeviceLike = None) -> dict[str, Any]:
    """`memory_stats`, with a level for each part of a key."""
    return _nested(memory_stats(device))


def memory_allocated(device: DeviceLike = None) -> int:
    """The bytes that tensors take, with their padding."""
    return int(memory_stats(device).get("allocated_bytes.all.current", 0))


def max_memory_allocated(device: DeviceLike = None) -> int:
    """The peak of `memory_allocated`."""
    return int(memory_stats(device).get("allocated_bytes.all.peak", 0))


def memory_reserved(device: DeviceLike = None) -> int:
    """The bytes that the device's allocator holds."""
    return int(memory_stats(device).get("reserved_bytes.all.current", 0))


def max_memory_reserved(device: DeviceLike = None) -> int:
    """The peak of `memory_reserved`."""
    return int(memory_stats(device).get("reserved_bytes.all.peak", 0))


def mem_get_info(device: DeviceLike = None) -> tuple[int, int]:
    """The free bytes, and all that this process may use."""
    _select(device)
    return _accelerator_memory.get_memory_info()


def device_memory_used(device: DeviceLike = None) -> int:
    """The bytes that `mem_get_info` does not count as free."""
    free, total = mem_get_info(device)
    return total - free


def reset_peak_memory_stats(device: DeviceLike = None) -> None:
    """Sets each peak to its current figure."""
    _select(device)
    _accelerator_memory.reset_peak_memory_stats()


def reset_accumulated_memory_stats(device: DeviceLike = None) -> None:
    """Sets the totals of what was allocated and freed to 0."""
    _select(device)
    _accelerator_memory.reset_accumulated_memory_stats()


def empty_cache() -> None:
    """Frees nothing, since memory goes back to the plugin as soon as its tensor is gone."""
    accelerator.choose()


def ipc_collect() -> None:
    """Frees nothing, since other processes get copies."""


def get_allocator_backend() -> str:
    """Memory comes from the PJRT plugin's allocator."""
    return "pjrt"


def memory_summary(device: DeviceLike = None, abbreviated: bool = False) -> str:
    """`memory_stats` as a table. Unless it is abbreviated, it also has the padding and the host's pinned memory."""
    stats = memory_stats(device)

    def row(title: str, figures: dict[str, Any], key: str) -> list[str]:
        text = units.size_text if "bytes" in key else str
        return [title, *(text(figures.get(f"{key}.{each}", 0)) for each in _FIGURES)]

    rows = [
        ["Metric", "Cur Usage", "Peak Usage", "Tot Alloc", "Tot Freed"],
        row("Allocated memory", stats, "allocated_bytes.all"),
        row("Requested memory", stats, "requested_bytes.all"),
        row("Reserved memory", stats, "reserved_bytes.all"),
        row("Allocations", stats, "allocation.all"),
    ]
    if not abbreviated:
        rows.append(["Padding", units.size_text(stats.get("padding_bytes.all.current", 0)), "", "", ""])
        rows.append(row("Pinned host memory", host_memory_stats(), "allocated_bytes"))
    title = f"PyTorch tpu memory summary, device ID 0. Out of memory: {stats.get('num_ooms', 0)} times"
    return f"{title}\n{units.table_text(rows)}\n"


def set_per_process_memory_fraction(fraction: float, device: DeviceLike = None) -> None:
    """Caps the bytes that tensors take, at that part of the device's memory or of TORCH_TPU_MEMORY_LIMIT."""
    global _fraction, _whole
    check_device(device)
    if not isinstance(fraction, float):
        raise TypeError(f"fraction must be a float, but got {fraction!r}")
    if not 0 <= fraction <= 1:
        raise ValueError(f"fraction must be from 0 to 1, but got {fraction}")
    startup.start()
    if _whole is None:
        _whole = mem_get_info()[1]
    _C.set_memory_limit(int(fraction * _whole))
    _fraction = fraction


def get_per_process_memory_fraction(device: DeviceLike = None) -> float:
    """What `set_per_process_memory_fraction` was last given, or 1."""
    check_device(device)
    return _fraction


def host_memory_stats() -> OrderedDict[str, Any]:
    """Of pinned memory. None is cached, so all that is allocated is active."""
    blocks, sizes = _C.pinned_stats()
    groups = {"allocations": blocks, "active_requests": blocks, "allocated_bytes": sizes, "active_bytes": sizes}
    stats = {f"{key}.{name}": each for key in groups for name, each in zip(_FIGURES, groups[key], strict=True)}
    stats |= {"num_host_alloc": stats["allocations.allocated"], "num_host_free": stats["allocations.freed"]}
    return OrderedDict(sorted(stats.items()))


def host_memory_stats_as_nested_dict() -> dict[str, Any]:
    """`host_memory_stats`, with a level for each part of a key."""
    return _nested(host_memory_stats())


def reset_peak_host_memory_stats() -> None:
    """Sets each peak of pinned memory to its current figure."""
    _C.reset_pinned_peaks()


def reset_accumulated_host_memory_stats() -> None:
    """Sets the totals of pinned memory to 0."""
    _C.reset_pinned_totals()


def _nested(stats: dict[str, Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for key, figure in stats.items():
        *path, last = key.split(".")
        level = tree
        for name in path:
            level = level.setdefault(name, {})
        level[last] = figure
    return tree


# The older names of torch.cuda.
memory_cached = memory_reserved
max_memory_cached = max_memory_reserved
reset_max_memory_allocated = reset_max_memory_cached = reset_peak_memory_stats


def __getattr__(name: str) -> Any:
    raise _absent.error_for(name if name in _absent.REASONS else f"memory.{name}")
