"""What the plugin does not do. Each of these would otherwise be ignored, or fail far from its cause."""

from collections.abc import Mapping
from typing import Any

from systolic.integrations._attention import FLOAT8_CACHES

_OTHER_MODEL = "serve another model"

# Arguments that must keep their defaults, by the feature that they turn on.
_REFUSED_ARGUMENTS = {
    "parallelism other than --tp-size": (
        "pp_size dp_size attn_dp_size dcp_size attn_cp_size dwdp_size lm_head_vp_size use_ray "
        "enable_prefill_cp enable_kv_cache_sharding enable_layernorm_sp enable_attn_tp_input_scattered"
    ),
    "other ways to place experts than --ep-size": (
        "moe_dp_size moe_dense_tp_size enable_eplb ep_num_redundant_experts init_expert_location "
        "ep_dispatch_algorithm elastic_ep_backend enable_paged_experts kt_weight_path enforce_shared_experts_fusion "
        "shared_experts_tp_size shared_experts_dwdp_size enable_shared_experts_attn_tp"
    ),
    "a choice of kernels for experts": "enable_fused_moe_sum_all_reduce",
    "reporting the choice of experts": "enable_return_routed_experts expert_distribution_recorder_mode",
    "LoRA": "enable_lora lora_paths",
    "speculative decoding": "speculative_algorithm",
    "diffusion models": "dllm_algorithm",
    "this kind of quantization": "modelopt_quant enable_quant_communications",
    "moving the KV cache": (
        "disaggregation_mode enable_hierarchical_cache enable_lmcache enable_flexkv enable_hisparse "
        "enable_unified_cache_external_linker"
    ),
    "other layouts of the KV cache": "enable_page_major_kv_layout enable_unified_memory prefill_only_disable_kv_cache",
    "offloading weights": "cpu_offload_gb offload_group_size enable_memory_saver",
    "returning hidden states": "enable_return_hidden_states return_hidden_states_mode enable_return_aux_hidden_states",
    "attention that is not causal": "enable_mis",
    "batch invariance": "enable_deterministic_inference rl_on_policy_target",
    "watermarks": "enable_watermark",
    "overlapping batches": "enable_two_batch_overlap",
    "looping over layers": "training_free_loop",
    "watching layers, which run only while they are recorded": (
        "forward_hooks debug_tensor_dump_output_folder msprobe_dump_config kv_canary"
    ),
    "torch.compile, as it records whole steps itself": "enable_torch_compile",
}
_ONLY_CHOICES = {"sampling_backend": "pytorch", "moe_a2a_backend": "none", "moe_runner_backend": "auto"}


def refusal(feature: str, fix: str = _OTHER_MODEL) -> ValueError:
    return ValueError(f"Systolic's SGLang plugin does not support {feature}; {fix}")


def _refuse(features: Mapping[str, object], fix: str = _OTHER_MODEL) -> None:
    """Raises for the first feature whose value is true."""
    for feature, is_wanted in features.items():
        if is_wanted:
            raise refusal(feature, fix)


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def check_arguments(arguments: Any, attention_backend: str) -> None:
    from sglang.srt.server_args import ServerArgs

    if arguments.device != "tpu":
        raise refusal(f"--device {arguments.device}", "set TORCH_TPU_PLATFORM=off to serve on another device")
    defaults = ServerArgs(model_path=arguments.model_path)
    for feature, names in _REFUSED_ARGUMENTS.items():
        for name in names.split():
            value, default = getattr(arguments, name), getattr(defaults, name)
            if value and value != default:
                raise refusal(feature, f"leave out {_flag(name)}")
    if arguments.kv_cache_dtype not in ("auto", *FLOAT8_CACHES):
        raise refusal(f"a KV cache of {arguments.kv_cache_dtype}", "give --kv-cache-dtype auto, fp8_e4m3 or fp8_e5m2")
    backends = dict.fromkeys(
        ["attention_backend", "prefill_attention_backend", "decode_attention_backend"], attention_backend
    )
    for name, ours in (backends | _ONLY_CHOICES).items():
        if getattr(arguments, name) not in (None, ours):
            raise refusal(f"{_flag(name)} {getattr(arguments, name)}", "leave it out")


def check_model(model: Any) -> None:
    from sglang.srt.configs.hybrid_arch import mambaish_config

    _refuse(
        {
            "models that do not generate text": not model.is_generation,
            "multimodal models": model.is_multimodal or model.model_is_mrope,
            "encoder-decoder models": model.is_encoder_decoder,
            "state-space layers": mambaish_config(model),
            "sparse attention": getattr(model.hf_text_config, "index_topk", None),
            "attention in chunks": model.attention_chunk_size,
        }
    )


def check_attention_layer(layer: Any, extras: Mapping[str, object]) -> None:
    _refuse(
        {
            "attention that is not causal": layer.is_cross_attention or layer.attn_type.name != "DECODER",
            "positions that attention itself encodes": layer.pos_encoding_mode != "NONE"
            or layer.xai_temperature_len > 0,
            "this way of capping scores": layer.logit_cap and layer.logit_capping_method != "tanh",
            "windows that start at the first token": layer.window_anchor_at_start,
            **{f"attention with {name}": value is not None for name, value in extras.items()},
        }
    )


def check_request(request: Any) -> None:
    """Raises what the server answers with status 400."""
    fields = ("input_embeds", "positional_embed_overrides", "decision_layout")
    wanted = {name: getattr(request, name, None) is not None for name in fields}
    wanted["beam_width"] = (request.sampling_params or {}).get("beam_width") not in (None, 1)
    wanted["images, video or audio"] = request.contains_mm_input()
    # SGLang would ignore these, or advise arguments that are refused.
    wanted["bidir_prefix_len"] = getattr(request, "bidir_prefix_len", None) not in (None, -1)
    wanted |= {name: getattr(request, name, False) for name in ("return_hidden_states", "return_routed_experts")}
    _refuse(wanted, "leave it out of the request")
