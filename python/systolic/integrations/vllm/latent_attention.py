"""vLLM's latent attention, as in DeepSeek-V3. Importing this puts it in place of vLLM's own, which needs CUDA."""

import dataclasses
from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.mla import MultiHeadLatentAttentionWrapper
from vllm.model_executor.models.utils import extract_layer_index
from vllm.v1.kv_cache_interface import MLAAttentionSpec

from systolic.integrations._attention import FLOAT8_CACHES, PagedBatch
from systolic.integrations.vllm import limits, versions
from systolic.integrations.vllm.attention import PagedAttentionBackend


class LatentAttention(torch.nn.Module, AttentionLayerBase):
    """In place of MLAAttention."""

    kv_sharing_target_layer_name = None
    _k_scale: torch.Tensor

    def __init__(self, name: str, kv_b_proj: Any, latent_size: int, value_size: int, scale: float) -> None:
        super().__init__()
        config = get_current_vllm_config()
        self.layer_name, self.kv_b_proj = name, kv_b_proj
        self._latent_size, self._value_size, self._scale = latent_size, value_size, scale
        skipped = config.cache_config.kv_cache_dtype_skip_layers
        is_skipped = skipped and str(extract_layer_index(name)) in skipped
        self.kv_cache_dtype = "auto" if is_skipped else config.cache_config.cache_dtype
        self.register_buffer("_k_scale", torch.ones((), dtype=torch.float32), persistent=False)
        config.compilation_config.static_forward_context[name] = self

    def forward(
        self, query: torch.Tensor, latents: torch.Tensor, rotated: torch.Tensor, **_unused: object
    ) -> torch.Tensor:
        batch: PagedBatch = get_forward_context().attn_metadata
        rows = torch.cat([latents, rotated.flatten(1)], 1)
        return batch.attend_to_latents(
            self.layer_name, query, rows, self.kv_b_proj.weight, self._value_size, self._scale, self._k_scale
        ).flatten(1)

    def get_attn_backend(self) -> type[PagedAttentionBackend]:
        return PagedAttentionBackend

    def get_kv_cache_config(self, vllm_config: Any) -> Any:
        spec = MLAAttentionSpec(
            block_size=vllm_config.cache_config.block_size,
            num_kv_heads=1,
            max_tp_shards=1,
            head_size=self._latent_size,
            dtype=FLOAT8_CACHES.get(self.kv_cache_dtype, vllm_config.model_config.dtype),
        )
        return versions.plan_keeping_all_pages(spec)

    # Its name in vLLM 0.32.
    get_kv_cache_spec = get_kv_cache_config


@MultiHeadLatentAttentionWrapper.register_oot
class LatentAttentionWrapper(MultiHeadLatentAttentionWrapper):
    """It keeps vLLM's `forward`, which makes the queries and the latents."""

    dcp_q_replicate = fuse_qkv_rmsnorm = False

    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        scale: float,
        qk_nope_head_dim: int,
        qk_rope_head_dim: int,
        v_head_dim: int,
        q_lora_rank: int | None,
        kv_lora_rank: int,
        mla_modules: Any,
        cache_config: object = None,
        quant_config: object = None,
        prefix: str = "",
        non_causal_multi_token_decode: bool = False,
        **_tuning: object,
    ) -> None:
        if mla_modules.is_sparse or non_causal_multi_token_decode:
            raise limits.refusal("latent attention that is sparse, or is not causal")
        torch.nn.Module.__init__(self)
        for field in dataclasses.fields(mla_modules):
            setattr(self, field.name, getattr(mla_modules, field.name))
        self.num_heads, self.q_lora_rank, self.kv_lora_rank = num_heads, q_lora_rank, kv_lora_rank
        self.qk_nope_head_dim, self.qk_rope_head_dim = qk_nope_head_dim, qk_rope_head_dim
        self.qk_head_dim, self.v_head_dim = qk_nope_head_dim + qk_rope_head_dim, v_head_dim
        self.mla_attn = LatentAttention(
            f"{prefix}.attn", self.kv_b_proj, kv_lora_rank + qk_rope_head_dim, v_head_dim, scale
        )
