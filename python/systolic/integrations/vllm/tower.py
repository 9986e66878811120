"""The vision tower of Qwen2-VL and Qwen2.5-VL. An image's shape is data, and its patches are padded to a few counts."""

import math
from typing import Any

import numpy as np
import torch
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.multimodal.encoder_budget import MultiModalBudget

from systolic.integrations._attention import attend_within
from systolic.integrations._programs import Programs
from systolic.integrations._serving import bucket_for, buckets
from systolic.integrations._steps import Weights

_FEWEST_TOKENS = 64


class _Attention(torch.nn.Module):
    """vLLM's own reads the bounds of the sequences on the host."""

    def __init__(self, scale: float, longest: int | None) -> None:
        super().__init__()
        self._scale, self._longest = scale, longest

    def forward(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, cu_seqlens: torch.Tensor, **_: object
    ) -> torch.Tensor:
        return attend_within(query[0], key[0], value[0], cu_seqlens, scale=self._scale, longest=self._longest)[None]


class Tower:
    """A token is a square of patches, which are consecutive. Tokens come row by row."""

    def __init__(self, config: Any, module: Any) -> None:
        self._module, self._weights = module, Weights(module)
        vision = config.model_config.hf_config.vision_config
        self._merge, self._patch_values = vision.spatial_merge_size, math.prod(module.patch_embed.proj.weight.shape[1:])
        self._pixel_dtype = module.input_norm.input_dtype or config.model_config.dtype
        # In most of Qwen2.5-VL's layers, attention stays within squares of this many tokens a side.
        self._window = getattr(module, "window_size", 0) // (vision.patch_size * self._merge)
        for index, block in enumerate(module.blocks):
            is_windowed = self._window and index not in module.fullatt_block_indexes
            longest = (self._window * self._merge) ** 2 if is_windowed else None
            block.attn.attn = _Attention(block.attn.attn.scale, longest)
        # vLLM refuses a request with a larger image.
        most = MultiModalBudget(config, MULTIMODAL_REGISTRY, enable_cache=False).encoder_cache_size
        most = min(most, config.model_config.max_model_len)
        self._buckets = [size for size in buckets(most) if size >= min(most, _FEWEST_TOKENS)]
        self._run = Programs(self._forward, self._weights.tensors)

    def warm_up(self) -> None:
        for tokens in self._buckets:
            self._launch(torch.zeros(0, self._patch_values, device="cpu"), 0, 0, tokens)

    def embed(self, patches: torch.Tensor, height: int, width: int) -> torch.Tensor:
        """A row for each token, on the host. The sizes are in patches."""
        rows, columns = height // self._merge, width // self._merge
        padded = self._launch(patches, rows, columns, bucket_for(rows * columns, self._buckets))
        return padded.cpu()[: rows * columns].clone()

    def _launch(self, patches: torch.Tensor, rows: int, columns: int, tokens: int) -> torch.Tensor:
        merge, count = self._merge, rows * columns
        pixels = torch.zeros(tokens * merge**2, self._patch_values, dtype=self._pixel_dtype, device="cpu")
        pixels[: len(patches)] = patches
        y, x, inner_y, inner_x = np.indices((rows, columns, merge, merge)).reshape(4, count, merge**2)
        places = np.zeros((tokens, merge**2, 2), np.int32)
        places[:count] = np.stack([y * merge + inner_y, x * merge + inner_x], 2)
        # The tokens of a window must be consecutive. A strip has the most windows for its tokens.
        side = self._window or tokens
        windows = y[:, 0] // side * columns + x[:, 0] // side
        order = np.append(windows.argsort(kind="stable"), np.arange(count, tokens))
        ends = np.unique(windows, return_counts=True)[1].cumsum()
        window_starts = np.full(2 * math.ceil(tokens / side) + 1, count, np.int32)
        window_starts[: len(ends) + 1] = 0, *ends
        starts = np.array([0, count], np.int32)
        embeddings: torch.Tensor = self._run(
            pixels, places[order].reshape(-1, 2), order, order.argsort(), starts * merge**2, window_starts * merge**2
        )
        return embeddings

    def _forward(
        self,
        pixels: torch.Tensor,
        places: torch.Tensor,
        order: torch.Tensor,
        inverse: torch.Tensor,
        starts: torch.Tensor,
        window_starts: torch.Tensor,
        *weights: torch.Tensor,
    ) -> torch.Tensor:
        with self._weights.replaced_by(weights):
            rotary = self._module.rotary_pos_emb
            cos, sin = rotary.get_cos_sin(rotary.max_position_embeddings)
            metadata = dict.fromkeys(["max_seqlen", "max_seqlen_full", "max_seqlen_window"]) | {
                "rotary_pos_emb_cos": cos[places].flatten(1),
                "rotary_pos_emb_sin": sin[places].flatten(1),
                "window_index": order,
                "reverse_indices": inverse,
                "cu_seqlens": starts,
                "cu_window_seqlens": window_starts,
            }
            embeddings: torch.Tensor = self._module(pixels, None, encoder_metadata=metadata)
        return embeddings
