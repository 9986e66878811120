"""SGLang's latent attention, as in DeepSeek-V3. Its own `forward` chooses among kernels for other devices."""

import functools
from typing import Any

import torch
from sglang.srt.model_executor.forward_context import get_attn_backend
from torch import Tensor

from systolic.integrations.sglang import limits


def adopt(model: torch.nn.Module) -> None:
    """For a model that has been loaded. A hook would have every process import DeepSeek's model."""
    layers: list[Any] = [each for each in model.modules() if hasattr(each, "attn_mqa")]
    for layer in layers:
        if type(layer).__name__ != "DeepseekV2AttentionMLA" or layer.attn_mqa.sliding_window_size >= 0:
            raise limits.refusal(f"the latent attention of {type(layer).__name__}")
        limits.check_attention_layer(layer.attn_mqa, {})
        layer.forward = functools.partial(_forward, layer)
        # These are copies of kv_b_proj.
        layer.w_kc = layer.w_vc = None


def _forward(
    layer: Any, positions: Tensor, hidden_states: Tensor, llama_4_scaling: Tensor | None = None, **_unused: object
) -> Tensor:
    if layer.q_lora_rank is None:
        query, latents = layer.q_proj(hidden_states)[0], layer.kv_a_proj_with_mqa(hidden_states)[0]
    else:
        query, latents = layer.fused_qkv_a_proj_with_mqa(hidden_states)[0].tensor_split([layer.q_lora_rank], 1)
        query = layer.q_b_proj(layer.q_a_layernorm(query))[0]
    query, rotated_query = query.unflatten(1, (-1, layer.qk_head_dim)).tensor_split([layer.qk_nope_head_dim], 2)
    latents, rotated_key = latents.tensor_split([layer.kv_lora_rank], 1)
    if layer.rotary_emb is not None:
        rotated_query, rotated_key = layer.rotary_emb(positions, rotated_query, rotated_key[:, None])
    query = torch.cat([query, rotated_query], 2)
    if llama_4_scaling is not None:
        query = (query * llama_4_scaling).to(query.dtype)
    latents = torch.cat([layer.kv_a_layernorm(latents), rotated_key.flatten(1)], 1)
    mixed = get_attn_backend().forward_metadata.attend_to_latents(
        layer.layer_id, query, latents, layer.kv_b_proj.weight, layer.v_head_dim, layer.scaling, layer.attn_mqa.k_scale
    )
    output: Tensor = layer.o_proj(mixed.flatten(1))[0]
    return output
