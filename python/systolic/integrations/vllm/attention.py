"""vLLM's attention layers, on `torch.tpu.ops.paged_attention`."""

import dataclasses
from typing import Any, ClassVar, NoReturn

import torch
from vllm.v1.attention.backend import AttentionBackend, AttentionImpl

from systolic.integrations._steps import write_slots
from systolic.integrations.vllm import limits
from systolic.tpu.ops import paged_attention


@dataclasses.dataclass(frozen=True)
class PagedBatch:
    """What all layers of a step share. The caches travel here, as within a recording they are placeholders."""

    slots: torch.Tensor
    page_table: torch.Tensor
    query_starts: torch.Tensor
    lengths: torch.Tensor
    caches: dict[str, tuple[torch.Tensor, ...]]
    """Keys and values by layer, each [pages, page size, heads, features]."""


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
        **extras: object,
    ) -> None:
        limits.check_attention_layer(alibi_slopes, extras)
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale, self.kv_cache_dtype = float(scale), kv_cache_dtype
        # vLLM's window counts the token itself.
        self._window = None if sliding_window is None else sliding_window - 1
        self._softcap = logits_soft_cap or None
        self._cache_owner = kv_sharing_target_layer_name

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
        keys, values = batch.caches[self._cache_owner or layer.layer_name]
        if self._cache_owner is None:
            write_slots(keys, batch.slots, key)
            write_slots(values, batch.slots, value)
        return output.copy_(
            paged_attention(
                query.to(keys.dtype),
                keys,
                values,
                batch.page_table,
                batch.query_starts,
                batch.lengths,
                scale=self.scale,
                window=self._window,
                softcap=self._softcap,
            )
        )


class PagedAttentionBackend(AttentionBackend):
    supported_dtypes: ClassVar[list[torch.dtype]] = [torch.bfloat16, torch.float16, torch.float32]

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type[PagedAttention]:
        return PagedAttention

    @staticmethod
    def get_builder_cls() -> NoReturn:
        # Only layers that rewrite the metadata ask for this.
        raise limits.refusal("attention layers with metadata of their own, such as chunked ones")

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True
