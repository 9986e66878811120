"""The KV cache: which layers have one, and its tensors."""

from collections.abc import Sequence
from typing import Any

import torch
from vllm.model_executor.layers.attention import Attention, EncoderOnlyAttention
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase

from systolic.integrations._attention import FLOAT8_CACHES
from systolic.integrations._serving import upload
from systolic.integrations.vllm import experts, limits, versions  # noqa: F401 (experts, for its registrations)
from systolic.integrations.vllm.latent_attention import LatentAttention


def _owners(config: Any) -> dict[str, Any]:
    """The layers of this process that own a cache, by name."""
    found = {}
    for name, layer in config.compilation_config.static_forward_context.items():
        if not isinstance(layer, AttentionLayerBase) or type(layer) is EncoderOnlyAttention:
            continue
        if type(layer) not in (Attention, LatentAttention):
            raise limits.refusal(f"{type(layer).__name__} layers")
        if layer.kv_sharing_target_layer_name is None and versions.cache_plan(layer, config) is not None:
            found[name] = layer
    return found


def plans(config: Any) -> dict[str, Any]:
    """What the engine is told of each layer that owns a cache."""
    return {name: versions.cache_plan(layer, config) for name, layer in _owners(config).items()}


def specs(config: Any) -> dict[str, Any]:
    """vLLM's KVCacheSpec for each layer that owns a cache."""
    return {name: versions.spec_in(plan) for name, plan in plans(config).items()}


def _allocate(layer: Any, spec: Any, pages: int) -> list[torch.Tensor]:
    sizes = [spec.head_size] if isinstance(layer, LatentAttention) else [spec.head_size, spec.head_size_v]
    # vLLM would have float8 held as bytes.
    dtype = FLOAT8_CACHES.get(layer.kv_cache_dtype, spec.dtype)
    return [
        upload(torch.zeros(pages, spec.block_size, spec.num_kv_heads, size, dtype=dtype, device="cpu"))
        for size in sizes
    ]


class PagedCaches:
    """Each tensor is [pages, page size, heads, features], and has a storage of its own, so that it can be donated."""

    def __init__(self, config: Any, kv_cache_config: Any, model: torch.nn.Module | None = None) -> None:
        """Given one of several models, such as a draft, it has the caches of that one alone."""
        if len(kv_cache_config.kv_cache_groups) > 1:
            raise limits.refusal("layers whose caches need separate page tables")
        own_specs, modules = specs(config), None if model is None else set(model.modules())
        (self.page_size,) = {spec.block_size for spec in own_specs.values()} or {config.cache_config.block_size}
        self.layers = {
            name: _allocate(layer, own_specs[name], kv_cache_config.num_blocks)
            for name, layer in _owners(config).items()
            if modules is None or layer in modules
        }
        self.tensors = [tensor for tensors in self.layers.values() for tensor in tensors]

    def by_layer(self, stand_ins: Sequence[torch.Tensor]) -> dict[str, tuple[torch.Tensor, ...]]:
        """Groups what a recording has in place of `tensors`."""
        rest = iter(stand_ins)
        return {name: tuple(next(rest) for _ in tensors) for name, tensors in self.layers.items()}
