"""A vLLM model as two functions of tensors: a step through its layers, and its head.

Weights and caches are arguments, so a program sees weights that are updated later, and is donated the caches.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from vllm.forward_context import set_forward_context

from systolic.integrations._serving import upload
from systolic.integrations.vllm.attention import PagedBatch


class _Caller(torch.nn.Module):
    """`functional_call` can only call `forward`."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, function: Callable[[], torch.Tensor]) -> torch.Tensor:
        return function()


class PagedModel:
    def __init__(self, config: Any, model: Any, cache_specs: Mapping[str, Any], page_count: int) -> None:
        self._config, self._model, self._caller = config, model, _Caller(model)
        self._cached_layers = list(cache_specs)
        weights = dict(self._caller.named_parameters()) | dict(self._caller.named_buffers())
        weights = {name: weight for name, weight in weights.items() if weight.device.type == "tpu"}
        self._weight_names, self.weights = list(weights), list(weights.values())
        self.caches = [
            upload(torch.zeros(page_count, spec.block_size, spec.num_kv_heads, size, dtype=spec.dtype, device="cpu"))
            for spec in cache_specs.values()
            for size in (spec.head_size, spec.head_size_v)
        ]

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
        pairs = zip(caches[::2], caches[1::2], strict=True)
        batch = PagedBatch(slots, page_table, query_starts, lengths, dict(zip(self._cached_layers, pairs, strict=True)))
        with set_forward_context(batch, self._config, num_tokens=len(tokens)):
            return self._using(weights, lambda: self._model(input_ids=tokens, positions=positions))

    def head(
        self, hidden: torch.Tensor, rows: torch.Tensor, *weights: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The float32 logits of some rows, and the likeliest token of each."""
        logits = self._using(weights, lambda: self._model.compute_logits(hidden[rows])).float().contiguous()
        return logits, logits.argmax(1)

    def _using(self, weights: Sequence[torch.Tensor], function: Callable[[], torch.Tensor]) -> torch.Tensor:
        named = dict(zip(self._weight_names, weights, strict=True))
        result: torch.Tensor = torch.func.functional_call(self._caller, named, (function,))
        return result
