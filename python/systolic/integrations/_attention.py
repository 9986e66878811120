"""A server's attention layers, on `torch.tpu.ops.paged_attention`."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from systolic.integrations._steps import write_slots
from systolic.tpu.ops import paged_attention

FLOAT8_CACHES = {"fp8": torch.float8_e4m3fn, "fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}
"""By the value of --kv-cache-dtype."""
Scale = Tensor | float | None
"""What the numbers in a float8 cache are to be multiplied by. Other caches ignore it."""


@dataclasses.dataclass(frozen=True)
class PagedBatch:
    """What all layers of a step share. The caches travel here, as within a recording they are placeholders."""

    slots: Tensor
    page_table: Tensor
    query_starts: Tensor
    lengths: Tensor
    caches: Mapping[Any, Sequence[Tensor]]
    """By layer, its keys and values, or its latents alone. Each is [pages, page size, heads, features]."""

    @property
    def token_count(self) -> Tensor:
        """Any later rows are padding."""
        return self.query_starts[-1]

    def write(self, layer: object, rows: Sequence[Tensor], scales: Sequence[Scale]) -> None:
        """Puts the step's own rows into each of the layer's caches."""
        for cache, new, scale in zip(self.caches[layer], rows, scales, strict=True):
            write_slots(cache, self.slots, _for_cache(new.reshape(-1, *cache.shape[2:]), cache, scale))

    def attend(self, layer: object, query: Tensor, scales: Sequence[Scale], **options: Any) -> Tensor:
        """The options are those of `paged_attention`."""
        keys, *values = self.caches[layer]
        # Both products are linear in the cache, so the scales can go on what is smaller.
        query = _scaled(query, keys, scales[0]) if _is_float8(keys) else query.to(keys.dtype)
        tables = self.page_table, self.query_starts, self.lengths
        return _scaled(
            paged_attention(query, keys, values[0] if values else None, *tables, **options), keys, scales[-1]
        )

    def attend_to_latents(
        self,
        layer: object,
        query: Tensor,
        latents: Tensor,
        expansion: Tensor,
        value_size: int,
        scale: float,
        cache_scale: Scale,
    ) -> Tensor:
        """Latent attention, in which no key or value of a head is ever made.

        A row of `latents` has the features that `expansion` takes, and then the rotated ones that all heads' keys end
        with. `expansion` is a matrix that gives, for each head, the rest of its key and then its value.
        """
        rank = expansion.shape[1]
        to_keys, to_values = expansion.unflatten(0, (query.shape[1], -1)).tensor_split([-value_size], 1)
        plain, rotated = query.tensor_split([to_keys.shape[1]], 2)
        query = torch.cat([torch.einsum("thd,hdr->thr", plain, to_keys), rotated], 2)
        self.write(layer, [latents], [cache_scale])
        mixed = self.attend(layer, query, [cache_scale], scale=scale, value_features=rank)
        return torch.einsum("thr,hvr->thv", mixed, to_values)


def attend_within(
    query: Tensor, key: Tensor, value: Tensor, starts: Tensor, longest: int | None = None, **options: Any
) -> Tensor:
    """Attention that is not causal, and has no cache, within each sequence of [rows, heads, features].

    Sequence s is the rows from `starts[s]` up to `starts[s + 1]`, and at most `longest`. The options are those of
    `paged_attention`.
    """
    # Each row is a page.
    table = starts[:-1, None] + torch.arange(longest or len(key), dtype=torch.int32, device=key.device)
    return paged_attention(
        query, key[:, None], value[:, None], table, starts, starts.diff(), is_causal=False, **options
    )


def _is_float8(cache: Tensor) -> bool:
    return cache.dtype.itemsize == 1


def _for_cache(rows: Tensor, cache: Tensor, scale: Scale) -> Tensor:
    if not _is_float8(cache):
        return rows
    # Beyond its range a cast would give NaN or infinity.
    most = torch.finfo(cache.dtype).max
    return (rows.float() if scale is None else rows.float() / scale).clamp(-most, most)


def _scaled(x: Tensor, cache: Tensor, scale: Scale) -> Tensor:
    return (x.float() * scale).to(x.dtype) if _is_float8(cache) and scale is not None else x
