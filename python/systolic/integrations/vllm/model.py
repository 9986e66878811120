"""A vLLM model as two functions of tensors: a step through its layers, and its head.

Weights and caches are arguments, so a program sees weights that are updated later, and is donated the caches.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from vllm.forward_context import set_forward_context

from systolic.integrations._steps import Weights
from systolic.integrations.vllm.attention import PagedBatch
from systolic.integrations.vllm.batch import Span
from systolic.integrations.vllm.caches import PagedCaches


class Extension:
    """A feature that gives a step more inputs than tokens and pages, such as each row's adapter."""

    changes_head = False
    """Whether the head gets such inputs too."""

    def prepare(self, schedule: Any, spans: Sequence[Span]) -> None:
        """Called with each SchedulerOutput, before its launches."""

    def inputs(self, spans: Sequence[Span], rows: int) -> Sequence[torch.Tensor | np.ndarray]:
        """For one launch. Their shapes depend only on `rows`. The warm-up gives no spans."""
        raise NotImplementedError

    def take(self, inputs: Iterator[torch.Tensor], arguments: dict[str, Any]) -> None:
        """Within a recording, takes as many inputs as it gave. It may change the arguments of the model's `forward`."""
        raise NotImplementedError

    def launched(self, result: Any) -> None:
        """Called with what each launch of the layers returned."""

    def warm_up(self) -> None:
        """Launches whichever of its own programs `inputs` does not."""


class PagedModel:
    def __init__(self, config: Any, model: Any, caches: PagedCaches, extensions: Sequence[Extension] = ()) -> None:
        self._config, self.module, self.extensions = config, model, extensions
        self.head_extensions = [each for each in extensions if each.changes_head]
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
        *others: torch.Tensor,
    ) -> Any:
        """Writes the tokens' keys and values into the caches, and returns their last hidden states.

        The others are the extensions' inputs, the caches and the weights.
        """
        rest, arguments = iter(others), {"input_ids": tokens, "positions": positions}
        with self._weights.replaced_by(others[len(others) - len(self.weights) :]):
            for extension in self.extensions:
                extension.take(rest, arguments)
            caches = self._caches.by_layer(list(itertools.islice(rest, len(self.caches))))
            batch = PagedBatch(slots, page_table, query_starts, lengths, caches)
            with set_forward_context(batch, self._config, num_tokens=len(tokens)):
                return self.module(**arguments)

    def head(
        self, hidden: torch.Tensor, rows: torch.Tensor, *others: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The float32 logits of some rows, and the likeliest token of each."""
        rest = iter(others)
        for extension in self.head_extensions:
            extension.take(rest, {})
        with self._weights.replaced_by(list(rest)):
            # A lone row would remain a view of the padded vocabulary, and need other programs than a stage's result.
            logits = self.module.compute_logits(hidden[rows]).float().clone(memory_format=torch.contiguous_format)
        return logits, logits.argmax(1)
