"""What SGLang's platform interface has no method for, through its registries of hooks and of attention backends."""

import logging
import os
import pkgutil
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import numpy as np
import torch
from sglang.srt.arg_groups import model_hook
from sglang.srt.arg_groups.choices import add_attention_backend_choices
from sglang.srt.layers.attention.attention_registry import register_attention_backend
from sglang.srt.managers.io_struct import ProfileReqOutput
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from sglang.srt.runtime_context import get_device, get_memory, get_parallel, get_schedule
from sglang.srt.utils.network import get_local_ip_auto

from systolic import tpu
from systolic._patches import registry
from systolic.integrations import _hosts
from systolic.integrations.sglang import cache, experts, limits, quantization
from systolic.integrations.sglang.attention import PagedAttention
from systolic.integrations.sglang.platform import ATTENTION_BACKEND
from systolic.integrations.sglang.runner import Runner


def _start_device(**_arguments: object) -> None:
    parallel = get_parallel()
    # A lone worker has the device of --base-gpu-id too.
    os.environ["LOCAL_RANK"] = str(get_device().gpu_id)
    _hosts.start_device(parallel.tp_rank, parallel.tp_size, get_device().gpu_id, parallel.nnodes)
    # Helpers that SGLang decorates with torch.compile would have Inductor compile for the host while it serves.
    torch.compiler.set_stance("force_eager")


def _watch_other_hosts(_result: None, **_arguments: object) -> None:
    if get_parallel().nnodes > 1:
        _hosts.watch_ranks(get_local_ip_auto(), logging.getLogger(__name__))


def _check_request(manager: Any, obj: Any, input_ids: Sequence[int] | None, **_keywords: object) -> None:
    limits.check_request(obj)
    # SGLang leaves this to the embedding, whose error would end the server.
    vocabulary = manager.model_config.vocab_size
    if input_ids and not 0 <= min(input_ids) <= max(input_ids) < vocabulary:
        raise ValueError(f"The prompt has a token outside the vocabulary, which runs from 0 to {vocabulary - 1}")
    # A session's history may be the whole prompt, so the scheduler checks those.
    if not input_ids and not (getattr(obj, "session_params", None) or {}).get("id"):
        raise ValueError("The prompt has no tokens")
    # They index the rows of one step. SGLang checks this only for /v1/score.
    has_whole_prompts = get_memory().disable_radix_cache and get_schedule().chunked_prefill_size <= 0
    if obj.token_indices_to_pool is not None and not has_whole_prompts:
        raise ValueError("token_indices_to_pool needs a server with --disable-radix-cache --chunked-prefill-size -1")


def _profile_the_device(profile: Callable[[object, object], object], manager: object, request: Any) -> object:
    """Clients ask for "GPU" by default. The other activities are CUDA's or ROCm's, and would end the server."""
    request.activities = ["TPU" if each == "GPU" else each for each in request.activities or ("CPU", "GPU")]
    if others := set(request.activities) - {"CPU", "TPU"}:
        refusal = limits.refusal(f"profiling {', '.join(sorted(others))}", "give the activities CPU and TPU")
        return ProfileReqOutput(success=False, message=str(refusal))
    return profile(manager, request)


def _add_statistics(reply: Any, scheduler: Any, _request: object) -> None:
    """For /server_info."""
    reply.internal_state["tpu"] = tpu.stats() | {
        "memory_allocated": tpu.memory_allocated(),
        "max_memory_allocated": tpu.max_memory_allocated(),
        "kv_cache_bytes": sum(each.nbytes for each in scheduler.tp_worker.model_runner.paged_model.caches),
    }


def _softcap_in_place(logits: torch.Tensor, cap: float) -> torch.Tensor:
    """SGLang's own is a Triton kernel."""
    return logits.div_(cap).tanh_().mul_(cap)


def _draw_with_seeds(logprobs: torch.Tensor, seeds: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    """A column of tokens. SGLang's own needs its compiled kernels for the noise."""
    keys = zip(seeds.tolist(), positions.tolist(), strict=True)
    noise = [np.random.default_rng([seed % 2**64, position]).gumbel(size=logprobs.shape[1]) for seed, position in keys]
    return (logprobs + torch.from_numpy(np.stack(noise))).argmax(1, keepdim=True)


def _adjust_as_for_triton(adjust: Callable[[object], object], server_args: object) -> object:
    """SGLang has a fixed list of the attention backends that take sinks. Ours does, as that one does."""
    with mock.patch.object(model_hook, "attention_backends_of", return_value=("triton", "triton")):
        return adjust(server_args)


_EXPERTS_METHOD = "layers.quantization.unquant.UnquantizedFusedMoEMethod"
_PROFILER = "managers.scheduler_components.profiler_manager.SchedulerProfilerManager"
_HOOKS: dict[str, tuple[HookType, Callable[..., object]]] = {
    "distributed.bootstrap.init_parallel_runtime": (HookType.BEFORE, _start_device),
    "distributed.bootstrap._init_parallel_groups": (HookType.AFTER, _watch_other_hosts),
    "model_executor.model_runner.ModelRunner": (HookType.REPLACE, Runner),
    "configs.model_config.ModelConfig._verify_quantization": (HookType.REPLACE, quantization.check),
    "model_loader.loader._get_quantization_config": (HookType.REPLACE, quantization.choose_no_method),
    "model_loader.loader._initialize_model": (HookType.AROUND, quantization.initialize_model),
    "mem_cache.kv_cache_configurator.KVCacheConfigurator._profile_available_bytes": (HookType.REPLACE, cache.budget),
    "managers.tokenizer_manager.TokenizerManager._validate_one_request": (HookType.BEFORE, _check_request),
    "managers.scheduler.Scheduler.get_internal_state": (HookType.AFTER, _add_statistics),
    f"{_PROFILER}._profile": (HookType.AROUND, _profile_the_device),
    "arg_groups.model_hook.handle_model_specific_adjustments": (HookType.AROUND, _adjust_as_for_triton),
    "layers.moe.topk.TopK.forward_native": (HookType.REPLACE, experts.route),
    "layers.moe.fused_moe_triton.layer.FusedMoE.__init__": (HookType.BEFORE, experts.check_count),
    f"{_EXPERTS_METHOD}.create_weights": (HookType.AFTER, experts.prepare),
    f"{_EXPERTS_METHOD}.process_weights_after_loading": (HookType.REPLACE, experts.keep_as_loaded),
    f"{_EXPERTS_METHOD}.apply": (HookType.REPLACE, experts.mix),
    "sglang.kernels.ops.elementwise.elementwise.fused_gate_sigmoid_mul_add": (HookType.REPLACE, experts.add_gated),
    "layers.logits_processor.fused_softcap": (HookType.REPLACE, _softcap_in_place),
    "layers.sampler.multinomial_with_seed": (HookType.REPLACE, _draw_with_seeds),
}


def _full_name(target: str) -> str:
    return target if target.startswith("sglang.") else f"sglang.srt.{target}"


def _add_hooks(_module: object) -> None:
    for target, (kind, hook) in _HOOKS.items():
        HookRegistry.register(_full_name(target), hook, kind)


def register() -> None:
    registry.request("sglang hooks", _add_hooks)
    add_attention_backend_choices([ATTENTION_BACKEND])
    register_attention_backend(ATTENTION_BACKEND)(_attention_backend)


def _attention_backend(runner: object) -> PagedAttention:
    """SGLang only logs a hook that it could not apply. No server starts without coming here."""
    for target, (_, hook) in _HOOKS.items():
        found = pkgutil.resolve_name(_full_name(target))
        if found is not hook and not hasattr(found, "__wrapped__"):
            raise limits.refusal(f"an SGLang whose {target} cannot be hooked", "install the tested release")
    return PagedAttention(runner)
