"""An SGLang model as two functions of tensors: a step through its layers, and its head.

Weights and caches are arguments, so a program sees weights that are updated later, and is donated the caches.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from sglang.srt.layers.logits_processor import LogitsMetadata, LogitsProcessor, LogitsProcessorOutput
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.model_executor.forward_mode import CaptureHiddenMode, ForwardMode
from sglang.srt.runtime_context import get_forward

from systolic.integrations._attention import PagedBatch
from systolic.integrations._steps import Weights, unpad_weights
from systolic.integrations.sglang import limits
from systolic.integrations.sglang.attention import PagedAttention


class _HeadInterceptor(torch.nn.Module):
    """Stands in for the logits processor, which is the only way to a model's hidden states and to its head."""

    def forward(
        self, _tokens: object, hidden: torch.Tensor, lm_head: object, *_unused: object, **_keywords: object
    ) -> LogitsProcessorOutput:
        self.found = (lm_head,)
        return LogitsProcessorOutput(next_token_logits=None, hidden_states=hidden)


class PagedModel:
    def __init__(self, model: Any, attention: PagedAttention) -> None:
        self.processor: Any = getattr(model, "logits_processor", None)
        if type(self.processor) is not LogitsProcessor:
            raise limits.refusal("models that compute their logits in a way of their own")
        self._model, self._attention, self._weights = model, attention, Weights(model)
        self.lm_head: object = None
        self.weights = self._weights.tensors
        unpad_weights(model)
        pool = attention.token_to_kv_pool
        self.caches = [cache.unflatten(0, (-1, pool.page_size)) for layer in pool.buffers_by_layer for cache in layer]
        self._caches_per_layer = len(pool.buffers_by_layer[0])

    def step(
        self,
        tokens: torch.Tensor,
        positions: torch.Tensor,
        slots: torch.Tensor,
        page_table: torch.Tensor,
        query_starts: torch.Tensor,
        lengths: torch.Tensor,
        *caches_and_weights: torch.Tensor,
    ) -> torch.Tensor:
        """Writes the tokens' keys and values into the caches, and returns their last hidden states."""
        caches, weights = caches_and_weights[: len(self.caches)], caches_and_weights[len(self.caches) :]
        each = self._caches_per_layer
        by_layer = {start // each: caches[start : start + each] for start in range(0, len(caches), each)}
        # What would differ between launches is left out, so a model that reads it fails instead of recording one value.
        batch = ForwardBatch(
            forward_mode=ForwardMode.EXTEND,
            batch_size=None,
            input_ids=tokens,
            req_pool_indices=None,
            seq_lens=None,
            out_cache_loc=slots,
            seq_lens_sum=None,
            positions=positions,
            capture_hidden_mode=CaptureHiddenMode.NULL,
        )
        paged = PagedBatch(slots, page_table, query_starts, lengths, by_layer)
        with self._headless(batch, paged), self._weights.replaced_by(weights):
            hidden: torch.Tensor = self._model.forward(tokens, positions, batch).hidden_states
        return hidden

    def head(
        self, hidden: torch.Tensor, rows: torch.Tensor, *weights: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The float32 logits of some rows, and the likeliest token of each. A step must have come first."""
        metadata = LogitsMetadata(forward_mode=ForwardMode.DECODE, capture_hidden_mode=CaptureHiddenMode.NULL)
        with self._weights.replaced_by(weights):
            logits = self.processor(None, hidden[rows], self.lm_head, metadata).next_token_logits.contiguous()
        return logits, logits.argmax(1)

    @contextlib.contextmanager
    def _headless(self, batch: ForwardBatch, paged: PagedBatch) -> Iterator[None]:
        interceptor = _HeadInterceptor()
        self._model.logits_processor, self._attention.forward_metadata = interceptor, paged
        try:
            with (
                get_forward().scoped(forward_batch=batch),
                forward_context(ForwardContext(attn_backend=self._attention), forward_batch=batch),
            ):
                yield
        finally:
            self._model.logits_processor, self._attention.forward_metadata = self.processor, None
        (self.lm_head,) = interceptor.found
