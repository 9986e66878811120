"""A vLLM model as two functions of tensors: a step through its layers, and its head.

Weights and caches are arguments, so a program sees weights that are updated later, and is donated the caches.
"""

from typing import Any

import torch
from vllm.forward_context import set_forward_context

from systolic.integrations._steps import Weights
from systolic.integrations.vllm.attention import PagedBatch
from systolic.integrations.vllm.caches import PagedCaches


class PagedModel:
    def __init__(self, config: Any, model: Any, caches: PagedCaches) -> None:
        self._config, self._model = config, model
        self._caches, self._weights = caches, Weights(model)
        self.caches, self.weights = caches.tensors, self._weights.tensors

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
        batch = PagedBatch(slots, page_table, query_starts, lengths, self._caches.by_layer(caches))
        with set_forward_context(batch, self._config, num_tokens=len(tokens)), self._weights.replaced_by(weights):
            hidden: torch.Tensor = self._model(input_ids=tokens, positions=positions)
        return hidden

    def head(
        self, hidden: torch.Tensor, rows: torch.Tensor, *weights: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The float32 logits of some rows, and the likeliest token of each."""
        with self._weights.replaced_by(weights):
            logits = self._model.compute_logits(hidden[rows]).float().contiguous()
        return logits, logits.argmax(1)
