"""What the device is. A launcher may ask before it starts its ranks, so asking must leave the TPU free."""

import dataclasses
import os

from systolic import _C
from systolic._base import env
from systolic._base.dynamo import assume_constant_result
from systolic._runtime import chips, hardware, startup
from systolic.tpu._device import DeviceLike, check_device


@dataclasses.dataclass(frozen=True)
class DeviceProperties:
    """What `get_device_properties` returns."""

    name: str
    total_memory: int
    """In bytes, and at most TORCH_TPU_MEMORY_LIMIT."""
    multi_processor_count: int = 1
    # The rest are the chip's published figures, and are None or 0 without a TPU.
    version: chips.TpuVersion | None = None
    devices_per_chip: int = 0
    hbm_bytes_per_chip: int = 0
    hbm_bytes_per_device: int = 0
    bf16_flops_per_chip: int = 0
    bf16_flops_per_device: int = 0
    sparse_cores_per_device: int = 0
    sparse_core_simd_width: int | None = None

    # See get_device_capability.
    major: int = 8
    minor: int = 0

    def topology(self, world_size: int | None = None) -> tuple[int, ...]:
        """The grid of chips that so many of a host's devices form, by default all of them.

        A fourth number counts each chip's devices, where it has several.
        """
        known = next((chip.host_topologies for chip in chips.CHIPS if chip.name == self.name), {1: "1,1,1"})
        if world_size is None:
            world_size = sum(tpu.node is not None for tpu in hardware.find_tpus()) if self.version else 1
        if world_size not in known:
            raise RuntimeError(
                f"No TPU topology found for count: {world_size!r}. The counts that are known for {self.name} are "
                f"{', '.join(map(str, known))}"
            )
        return tuple(map(int, known[world_size].split(",")))


@assume_constant_result
def get_device_properties(device: DeviceLike = None) -> DeviceProperties:
    """The device's name, its memory, and a TPU's figures. Only on a GPU does this start the runtime."""
    check_device(device)
    platform = startup.platform()
    if not platform.is_accelerator:
        return DeviceProperties("XLA host (cpu)", _limited(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE")))
    tpus = hardware.find_tpus() if platform.forms_slices else []
    chip = tpus[0].chip if tpus else None
    if chip is None:
        startup.start()
        return DeviceProperties(*_C.runtime_info())
    memory = chip.hbm_bytes // chip.devices_per_chip
    return DeviceProperties(
        chip.name,
        _limited(memory),
        version=chips.TpuVersion(chip.name),
        devices_per_chip=chip.devices_per_chip,
        hbm_bytes_per_chip=chip.hbm_bytes,
        hbm_bytes_per_device=memory,
        bf16_flops_per_chip=round(chip.bf16_flops),
        bf16_flops_per_device=round(chip.bf16_flops_per_device),
        sparse_cores_per_device=chip.sparse_cores_per_device,
        sparse_core_simd_width=chip.sparse_core_simd_width,
    )


def get_device_name(device: DeviceLike = None) -> str:
    """The name in `get_device_properties`."""
    return get_device_properties(device).name


def get_device_capability(device: DeviceLike = None) -> tuple[int, int]:
    """(8, 0), the first of CUDA's with bfloat16, which is what programs ask it for. It tells nothing of the chip."""
    check_device(device)
    return DeviceProperties.major, DeviceProperties.minor


def get_arch_list() -> list[str]:
    """Empty: no kernel is compiled ahead."""
    return []


def get_gencode_flags() -> str:
    """Empty, as `get_arch_list` is."""
    return ""


def _limited(memory: int) -> int:
    return min(memory, env.byte_count("TORCH_TPU_MEMORY_LIMIT", 0) or memory)
