"""What vLLM asks of a platform. The API server calls this too, so nothing here may start the device."""

import os
from typing import Any

import torch
from vllm.platforms.interface import Platform, PlatformEnum

from systolic import _C
from systolic.integrations.vllm import combinations, limits, versions
from systolic.integrations.vllm.kv_transfer import settings

REMOTE_REPLICAS = "systolic_remote_replicas"
"""In `additional_config`, how many replicas on other hosts the first depends on. vLLM hides that from a worker."""


def _remote_replica_count(config: Any) -> int:
    parallel = config.parallel_config
    # Where each host has an API server, only the engines of a model with experts wait for each other.
    if parallel.local_engines_only and not config.model_config.is_moe:
        return 0
    return max(int(parallel.data_parallel_size - parallel.data_parallel_size_local), 0)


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
        versions.choose_scheduler_messages()

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: Any) -> None:
        from vllm.config import CompilationMode

        # The worker records whole steps itself.
        vllm_config.compilation_config.mode = CompilationMode.NONE
        combinations.apply_defaults(vllm_config)
        if transfer := vllm_config.kv_transfer_config:
            limits.check_connector(vllm_config)
            transfer.kv_connector_module_path = settings.MODULE

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        limits.check_config(vllm_config)
        combinations.check(vllm_config)
        parallel = vllm_config.parallel_config
        if parallel.worker_cls == "auto":
            parallel.worker_cls = "systolic.integrations.vllm.worker.Worker"
        if remote_count := _remote_replica_count(vllm_config):
            vllm_config.additional_config[REMOTE_REPLICAS] = remote_count
        if (remote_count or parallel.nnodes_within_dp > 1) and parallel.distributed_executor_backend == "mp":
            parallel.distributed_executor_backend = "systolic.integrations.vllm.executor.Executor"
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
