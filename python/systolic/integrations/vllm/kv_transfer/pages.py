"""One worker's part of the KV cache, and the programs that copy its pages to the host and back."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from vllm.distributed import get_tp_group

from systolic.integrations._programs import Programs
from systolic.integrations._serving import pieces

# The counts of pages that a launch moves.
_BUCKETS = (4, 32)
_HEAD_AXIS = 2

Layers = dict[str, list[torch.Tensor]]
"""Each tensor is [pages, page size, heads, features]."""


class Pages:
    def __init__(self, config: Any, caches: Any) -> None:
        model, group = config.model_config, get_tp_group()
        self._caches, self.layers = caches, list(caches.layers)
        self._head_count = 1 if model.use_mla else model.get_total_num_kv_heads()
        self.heads = self.heads_of(group.rank_in_group, group.world_size)
        if any(tensor.shape[_HEAD_AXIS] != len(self.heads) for tensor in caches.tensors):
            raise ValueError(
                "A cache whose layers differ in their heads cannot be moved; leave out --kv-transfer-config"
            )
        self.model_digest = _digest(config)
        self._gather, self._scatter = Programs(_gather, caches.tensors), Programs(_scatter, caches.tensors)

    def heads_of(self, rank: int, rank_count: int) -> range:
        """The key-value heads of a tensor-parallel rank. With too few of them, neighbouring ranks have the same."""
        start = rank * self._head_count // rank_count
        return range(start, start + max(self._head_count // rank_count, 1))

    def blank(self, layer: str, page_count: int, head_count: int) -> list[torch.Tensor]:
        """A layer's tensors on the host, not yet filled."""
        return [
            torch.empty(page_count, cache.shape[1], head_count, *cache.shape[3:], dtype=cache.dtype, device="cpu")
            for cache in self._caches.layers[layer]
        ]

    def warm_up(self) -> None:
        for count in _BUCKETS:
            self.write([0] * count, self.read([0] * count))

    def read(self, pages: Sequence[int]) -> Layers:
        layers = {name: self.blank(name, len(pages), len(self.heads)) for name in self.layers}
        for part, numbers in _launches(pages):
            for whole, values in zip(self._in_order(layers), self._gather(numbers), strict=True):
                whole[part.start : part.stop] = values.cpu()[: len(part)]
        return layers

    def write(self, pages: Sequence[int], layers: Layers) -> None:
        for part, numbers in _launches(pages):
            padded = [whole.new_zeros(len(numbers), *whole.shape[1:]) for whole in self._in_order(layers)]
            for values, whole in zip(padded, self._in_order(layers), strict=True):
                values[: len(part)] = whole[part.start : part.stop]
            self._scatter(numbers, *padded)

    def _in_order(self, layers: Layers) -> list[torch.Tensor]:
        return [tensor for name in self.layers for tensor in layers[name]]


def _launches(pages: Sequence[int]) -> Iterator[tuple[range, np.ndarray]]:
    """The padding is page 0, which no request has."""
    for part, bucket in pieces(len(pages), _BUCKETS):
        yield part, np.pad(np.array(pages[part.start : part.stop], np.int32), (0, bucket - len(part)))


def _gather(numbers: torch.Tensor, *caches: torch.Tensor) -> list[torch.Tensor]:
    return [cache[numbers] for cache in caches]


def _scatter(numbers: torch.Tensor, *values_and_caches: torch.Tensor) -> tuple[()]:
    count = len(values_and_caches) // 2
    for values, cache in zip(values_and_caches[:count], values_and_caches[count:], strict=True):
        cache.index_put_((numbers,), values)
    return ()


def _digest(config: Any) -> str:
    """Of all that decides what a page holds, besides the prompt."""
    model, cache = config.model_config, config.cache_config
    facts = [model.model, model.revision, model.dtype, model.quantization, cache.cache_dtype, cache.block_size]
    facts += [model.use_mla, model.get_sliding_window(), model.hf_config.to_json_string()]
    return hashlib.sha256(json.dumps(facts, default=str).encode()).hexdigest()
