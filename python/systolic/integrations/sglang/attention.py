"""SGLang's attention layers, on `torch.tpu.ops.paged_attention`."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend

from systolic.integrations._steps import write_slots
from systolic.integrations.sglang import limits
from systolic.tpu.ops import paged_attention


@dataclasses.dataclass(frozen=True)
class PagedBatch:
    """What all layers of a step share. The caches travel here, as within a recording they are placeholders."""

    slots: torch.Tensor
    page_table: torch.Tensor
    query_starts: torch.Tensor
    lengths: torch.Tensor
    keys: Sequence[torch.Tensor]
    values: Sequence[torch.Tensor]


class PagedAttention(AttentionBackend):
    forward_metadata: PagedBatch | None

    def __init__(self, runner: Any) -> None:
        self.req_to_token_pool, self.token_to_kv_pool = runner.req_to_token_pool, runner.token_to_kv_pool

    def forward_extend(
        self,
        query: torch.Tensor,
        key: torch.Tensor | None,
        value: torch.Tensor | None,
        layer: Any,
        _forward_batch: object,
        save_kv_cache: bool = True,
        **extras: object,
    ) -> torch.Tensor:
        """To decode is to extend by one token, so every step comes here."""
        limits.check_attention_layer(layer, extras)
        if key is None or value is None or not save_kv_cache:
            raise limits.refusal("layers that read another layer's cache")
        batch = self.forward_metadata
        assert batch is not None
        keys, values = batch.keys[layer.layer_id], batch.values[layer.layer_id]
        write_slots(keys, batch.slots, key)
        write_slots(values, batch.slots, value)
        output = paged_attention(
            query.reshape(-1, layer.tp_q_head_num, layer.qk_head_dim).to(keys.dtype),
            keys,
            values,
            batch.page_table,
            batch.query_starts,
            batch.lengths,
            scale=layer.scaling,
            window=None if layer.sliding_window_size < 0 else layer.sliding_window_size,
            softcap=layer.logit_cap or None,
        )
        return output.flatten(1).to(layer.out_dtype or query.dtype)
