"""SGLang's attention layers, on `torch.tpu.ops.paged_attention`."""

import inspect
from typing import Any

import torch
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.layers.radix_attention import RadixAttention

from systolic.integrations._attention import PagedBatch
from systolic.integrations.sglang import limits


def add_windows(model: torch.nn.Module, config: Any) -> None:
    """SGLang's code for Mistral, Qwen and others ignores their window, and so is wrong for any longer sequence."""
    layers = [layer for layer in model.modules() if isinstance(layer, RadixAttention)]
    # A checkpoint may name a window that its architecture does not have, and Transformers then ignores it too.
    has_window = "sliding_window" in inspect.signature(type(config)).parameters and config.sliding_window
    if not has_window or any(layer.sliding_window_size >= 0 for layer in layers):
        return
    kinds = getattr(config, "layer_types", None)
    for layer in layers:
        if not kinds or kinds[layer.layer_id] == "sliding_attention":
            # SGLang does not count the token itself.
            layer.sliding_window_size = config.sliding_window - 1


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
        sinks: torch.Tensor | None = None,
        **extras: object,
    ) -> torch.Tensor:
        """To decode is to extend by one token, so every step comes here."""
        limits.check_attention_layer(layer, extras)
        if key is None or value is None or not save_kv_cache:
            raise limits.refusal("layers that read another layer's cache")
        batch = self.forward_metadata
        assert batch is not None
        if len(batch.caches[layer.layer_id]) == 1:
            raise limits.refusal("this model's own latent attention")
        scales = layer.k_scale, layer.v_scale
        batch.write(layer.layer_id, (key, value), scales)
        output = batch.attend(
            layer.layer_id,
            query.reshape(-1, layer.tp_q_head_num, layer.qk_head_dim),
            scales,
            sinks=sinks,
            scale=layer.scaling,
            window=None if layer.sliding_window_size < 0 else layer.sliding_window_size,
            softcap=layer.logit_cap or None,
        )
        return output.flatten(1).to(layer.out_dtype or query.dtype)
