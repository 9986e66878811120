"""The KV cache: which layers have one, and its tensors."""

from collections.abc import Sequence
from typing import Any

import torch
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase

from systolic.integrations._serving import upload
from systolic.integrations.vllm import limits


def specs(config: Any) -> dict[str, Any]:
    """vLLM's KVCacheSpec for each layer that owns a cache."""
    found = {}
    for name, layer in config.compilation_config.static_forward_context.items():
        if not isinstance(layer, AttentionLayerBase):
            continue
        if type(layer) is not Attention:
            raise limits.refusal(f"{type(layer).__name__} layers")
        if layer.kv_sharing_target_layer_name is None:
            found[name] = layer.get_kv_cache_spec(config)
    return found


class PagedCaches:
    """Each tensor is [pages, page size, ...], and has a storage of its own, so that it can be donated."""

    def __init__(self, config: Any, kv_cache_config: Any) -> None:
        if len(kv_cache_config.kv_cache_groups) != 1:
            raise limits.refusal("layers whose caches need separate page tables")
        pages, layers = kv_cache_config.num_blocks, specs(config)
        (self.page_size,) = {spec.block_size for spec in layers.values()}
        self._layers = {
            name: [
                upload(torch.zeros(pages, spec.block_size, spec.num_kv_heads, size, dtype=spec.dtype, device="cpu"))
                for size in (spec.head_size, spec.head_size_v)
            ]
            for name, spec in layers.items()
        }
        self.tensors = [tensor for tensors in self._layers.values() for tensor in tensors]

    def by_layer(self, stand_ins: Sequence[torch.Tensor]) -> dict[str, tuple[torch.Tensor, ...]]:
        """Groups what a recording has in place of `tensors`."""
        rest = iter(stand_ins)
        return {name: tuple(next(rest) for _ in tensors) for name, tensors in self._layers.items()}
