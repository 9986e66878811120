"""What SGLang asks of a platform. The HTTP server calls this too, so nothing here may start the device."""

from typing import Any

import torch
from sglang.srt.platforms.interface import PlatformEnum, SRTPlatform

from systolic import tpu
from systolic._runtime import startup
from systolic.integrations.sglang import limits

ATTENTION_BACKEND = "systolic"


class SystolicPlatform(SRTPlatform):
    # Only for this value does SGLang consult the methods below.
    _enum = PlatformEnum.OOT
    device_name = "tpu"
    device_type = "tpu"

    def apply_server_args_defaults(self, server_args: Any) -> None:
        limits.check_arguments(server_args, ATTENTION_BACKEND)
        defaults = {
            "page_size": 16,
            "max_running_requests": 128 if startup.platform().is_accelerator else 32,
            # Decoding waits for a whole chunk.
            "chunked_prefill_size": 2048 if startup.platform().is_accelerator else 512,
            # The rest is for the programs' code and temporaries.
            "mem_fraction_static": 0.85,
        }
        for name, value in defaults.items():
            if getattr(server_args, name) is None:
                setattr(server_args, name, value)
        server_args.attention_backend = ATTENTION_BACKEND
        server_args.sampling_backend = "pytorch"
        server_args.disable_custom_all_reduce = server_args.disable_shared_experts_fusion = True
        # The scheduler's tensors are on the host, so it needs each step's tokens before it builds the next.
        server_args.disable_overlap_schedule = True
        # Layers with a window share the one page table.
        server_args.disable_hybrid_swa_memory = True
        if not startup.platform().is_accelerator:
            # An idle scheduler would spin on a core that the device, or the next request's tokenizer, could use.
            server_args.sleep_on_idle = True

    def get_default_attention_backend(self) -> str:
        return ATTENTION_BACKEND

    def get_kv_pool_cls(self, *, kind: str) -> type | None:
        from systolic.integrations.sglang.cache import DeviceCache, DeviceLatentCache

        # SGLang asks for every kind. Models that need another are refused before that.
        return {"mha": DeviceCache, "mla": DeviceLatentCache}.get(kind)

    def get_compile_backend(self, mode: str | None = None) -> str:
        # This is for small helpers, which run either on the host or within a recording.
        return "eager"

    def get_torch_distributed_backend_str(self) -> str:
        return "tpu_dist"

    def get_group_coordinator_device(self, local_rank: int) -> torch.device:
        return torch.device("tpu", 0)

    def get_device(self, device_id: int | None = None) -> str:
        return "tpu" if device_id is None else f"tpu:{device_id}"

    def set_device(self, device: torch.device) -> None:
        tpu.set_device(device)

    def get_device_name(self, device_id: int = 0) -> str:
        return tpu.get_device_name() if tpu.is_initialized() else self.device_name

    def get_device_capability(self, device_id: int = 0) -> None:
        """A TPU has no such number."""

    def get_device_total_memory(self, device_id: int = 0) -> int:
        """SGLang takes 0 for unknown."""
        return tpu.mem_get_info()[1] if tpu.is_initialized() else 0

    def get_current_memory_usage(self, device: object = None) -> int:
        free, total = self.get_available_memory()
        return total - free

    def get_available_memory(self, device_id: int = 0) -> tuple[int, int]:
        return tpu.mem_get_info()

    def get_torch_profiler_activity_str(self) -> str:
        return "TPU"

    def get_torch_profiler_activity(self) -> torch.profiler.ProfilerActivity:
        return torch.profiler.ProfilerActivity.PrivateUse1

    def synchronize(self) -> None:
        tpu.synchronize()
