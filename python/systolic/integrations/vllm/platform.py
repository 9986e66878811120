"""What vLLM asks of a platform. The API server calls this too, so nothing here may start the device."""

import os
from typing import Any

import torch
from vllm.platforms.interface import Platform, PlatformEnum

from systolic import _C
from systolic.integrations.vllm import combinations, limits


class SystolicPlatform(Platform):
    # PlatformEnum.TPU would mean Google's own plugin, which vLLM then imports.
    _enum = PlatformEnum.OOT
    device_name = "tpu"
    device_type = "tpu"
    dispatch_key = "PrivateUse1"
    dist_backend = "tpu_dist"
    simple_compile_backend = "tpu"
    device_control_env_var = "TPU_VISIBLE_DEVICES"

    @classmethod
    def pre_register_and_update(cls, parser: object = None) -> None:
        # This also chooses the form of the scheduler's messages.
        os.environ.setdefault("VLLM_USE_V2_MODEL_RUNNER", "0")

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: Any) -> None:
        from vllm.config import CompilationMode

        # The worker records whole steps itself.
        vllm_config.compilation_config.mode = CompilationMode.NONE
        combinations.apply_defaults(vllm_config)

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        limits.check_config(vllm_config)
        combinations.check(vllm_config)
        if vllm_config.parallel_config.worker_cls == "auto":
            vllm_config.parallel_config.worker_cls = "systolic.integrations.vllm.worker.Worker"
        if _C.is_started():
            # A forked child could not use the device.
            os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"

    @classmethod
    def validate_request(cls, processed_inputs: object, params: Any) -> None:
        limits.check_request(params)

    @classmethod
    def get_attn_backend_cls(cls, selected_backend: Any, attn_selector_config: Any, num_heads: object = None) -> str:
        limits.check_attention_choice(selected_backend, attn_selector_config)
        return "systolic.integrations.vllm.attention.PagedAttentionBackend"

    @classmethod
    def get_punica_wrapper(cls) -> str:
        return "systolic.integrations.vllm.lora.Products"

    @classmethod
    def import_kernels(cls) -> None:
        """vLLM's compiled kernels are all for other devices."""

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        return cls.device_name

    @classmethod
    def set_device(cls, device: torch.device) -> None:
        torch.accelerator.set_device_index(device)

    @classmethod
    def manual_seed_all(cls, seed: int) -> None:
        torch.manual_seed(seed)

    @classmethod
    def inference_mode(cls) -> torch.no_grad:
        return torch.no_grad()

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return False
