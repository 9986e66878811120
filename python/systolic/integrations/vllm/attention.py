"""vLLM's attention layers, on `torch.tpu.ops.paged_attention`."""

from typing import Any, ClassVar

import torch
from vllm.forward_context import get_forward_context
from vllm.v1.attention.backend import AttentionBackend, AttentionImpl, AttentionMetadataBuilder, AttentionType

from systolic.integrations._attention import PagedBatch, attend_within
from systolic.integrations._steps import stand_in_for
from systolic.integrations.vllm import limits

__all__ = ["PagedAttention", "PagedAttentionBackend", "PagedBatch"]


class PagedAttention(AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None,
        attn_type: str,
        kv_sharing_target_layer_name: str | None,
        sinks: torch.Tensor | None = None,
        **extras: object,
    ) -> None:
        limits.check_attention_layer(alibi_slopes, extras)
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale, self.kv_cache_dtype = float(scale), kv_cache_dtype
        # vLLM's window counts the token itself.
        self._window = None if sliding_window is None else sliding_window - 1
        self._softcap = logits_soft_cap or None
        self._cache_owner, self._sinks = kv_sharing_target_layer_name, sinks
        self._has_cache = attn_type == AttentionType.DECODER

    def forward(
        self,
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: object,
        batch: PagedBatch,
        output: torch.Tensor,
        **_scales: None,
    ) -> torch.Tensor:
        options: dict[str, Any] = {
            "scale": self.scale,
            "window": self._window,
            "softcap": self._softcap,
            "sinks": stand_in_for(self._sinks),
        }
        if not self._has_cache:
            return output.copy_(attend_within(query, key, value, batch.query_starts, **options))
        owner = layer if self._cache_owner is None else get_forward_context().no_compile_layers[self._cache_owner]
        scales = owner._k_scale, owner._v_scale
        if owner is layer:
            batch.write(layer.layer_name, (key, value), scales)
        return output.copy_(batch.attend(owner.layer_name, query, scales, **options))


class PagedAttentionBackend(AttentionBackend):
    supported_dtypes: ClassVar[list[torch.dtype]] = [torch.bfloat16, torch.float16, torch.float32]

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type[PagedAttention]:
        return PagedAttention

    @staticmethod
    def get_builder_cls() -> Any:
        """Some layers derive a class from it, though none is ever made. `caches.specs` refuses those that need one."""
        return AttentionMetadataBuilder

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True
