"""What VeRL asks of a platform. Every Ray actor calls this, and most have no chip to start the device on."""

import contextlib
from types import ModuleType
from typing import Any

import torch
from verl.plugin.platform import PlatformBase

from systolic import tpu
from systolic._distributed.backend import BACKEND_NAME


class TpuPlatform(PlatformBase):
    device_name = "tpu"
    vendor_name = "google"

    @property
    def device_module(self) -> ModuleType:
        return tpu

    def is_available(self) -> bool:
        return True

    def current_device(self) -> int:
        return tpu.current_device()

    def device_count(self) -> int:
        return tpu.device_count()

    def set_device(self, device_index: int) -> None:
        tpu.set_device(device_index)

    def synchronize(self, device_index: int | None = None) -> None:
        tpu.synchronize(device_index)

    def manual_seed(self, seed: int) -> None:
        tpu.manual_seed(seed)

    def manual_seed_all(self, seed: int) -> None:
        tpu.manual_seed_all(seed)

    def set_allocator_settings(self, settings: str) -> None:
        """Those are of CUDA's allocator."""

    def empty_cache(self) -> None:
        tpu.empty_cache()

    def get_device_capability(self, device_index: int = 0) -> tuple[None, None]:
        return None, None

    def communication_backend_name(self) -> str:
        return BACKEND_NAME

    def visible_devices_envvar(self) -> str:
        return "TPU_VISIBLE_DEVICES"

    def nvtx_range(self, msg: str) -> contextlib.AbstractContextManager[object]:
        return torch.profiler.record_function(msg)

    def profiler_start(self) -> None:
        """VeRL calls this for Nsight alone."""

    def profiler_stop(self) -> None:
        """VeRL calls this for Nsight alone."""

    def ray_resource_name(self) -> str:
        return "TPU"

    def ray_noset_envvars(self) -> list[str]:
        return ["RAY_EXPERIMENTAL_NOSET_TPU_VISIBLE_CHIPS"]

    def ray_resource_options(self, num_gpus: float) -> dict[str, Any]:
        """VeRL asks for a fraction, so that processes can share a GPU. They cannot share a chip."""
        return {"resources": {"TPU": 1}}

    def is_ipc_supported(self) -> bool:
        return False

    def cudart(self) -> None:
        return None
