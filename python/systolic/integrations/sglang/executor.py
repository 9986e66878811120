"""Runs SGLang's batches with programs that were all compiled at the start."""

import copy
from typing import Any

import numpy as np
import torch

from systolic import tpu
from systolic.integrations._programs import Programs
from systolic.integrations._serving import bucket_for, buckets, pieces
from systolic.integrations._steps import padding
from systolic.integrations.sglang.batch import Batch
from systolic.integrations.sglang.model import PagedModel
from systolic.integrations.sglang.sampler import Sampler

_MOST_TOKENS_PER_LAUNCH = 2048


class Executor:
    def __init__(
        self, model: PagedModel, slots_by_request: torch.Tensor, page_size: int, most_tokens: int, most_requests: int
    ) -> None:
        self._model, self._page_size, self._most_requests = model, page_size, most_requests
        self._first_slots = slots_by_request.numpy()[:, ::page_size]
        self.buckets = buckets(min(max(most_tokens, self._most_requests), _MOST_TOKENS_PER_LAUNCH))
        self._row_buckets = self._buckets_up_to(min(self._most_requests, self.buckets[-1]))
        self._step = Programs(model.step, [*model.caches, *model.weights])
        self._head = Programs(model.head, model.weights)
        self._sampler = Sampler()
        # SGLang's own code then picks the rows and scores the prompts, and only the head's product is ours.
        self._host_processor = copy.copy(model.processor)
        self._host_processor._get_logits = lambda hidden, *_arguments, **_keywords: self._host_logits(hidden)

    def warm_up(self) -> None:
        """Launches each program on padding alone."""
        for tokens in self.buckets:
            hidden = self._step(*padding(tokens, self._table_shape(tokens)))
            for rows in self._buckets_up_to(min(tokens, self._row_buckets[-1])):
                logits, _ = self._head(hidden, np.zeros(rows, np.int32))
                if rows == tokens:
                    self._sampler.warm_up(logits)
        tpu.synchronize()

    def next_tokens(self, forward_batch: Any) -> torch.Tensor:
        """Only the tokens leave the device."""
        batch, sampling = Batch(forward_batch, self._first_slots, self._page_size), forward_batch.sampling_info
        chosen = []
        for rows, hidden in self._launch(batch):
            sequences = slice(*np.searchsorted(batch.ends, [rows.start, rows.stop], side="right").tolist())
            if count := sequences.stop - sequences.start:
                last_rows = np.zeros(bucket_for(count, self._row_buckets), np.int32)
                last_rows[:count] = batch.ends[sequences] - 1 - rows.start
                logits, tokens = self._head(hidden, last_rows)
                if not sampling.facts.all_greedy:
                    tokens = self._sampler.draw(logits, sampling, sequences)
                chosen.append((tokens, count))
        return torch.cat([tokens.cpu()[:count] for tokens, count in chosen])

    def logits(self, forward_batch: Any) -> Any:
        """A LogitsProcessorOutput on the host, for SGLang's own sampler."""
        launched = self._launch(Batch(forward_batch, self._first_slots, self._page_size))
        hidden = torch.cat([hidden.cpu()[: len(rows)] for rows, hidden in launched])
        return self._host_processor(forward_batch.input_ids, hidden, self._model.lm_head, forward_batch)

    def _launch(self, batch: Batch) -> list[tuple[range, torch.Tensor]]:
        return [
            (rows, self._step(*batch.step_inputs(rows, bucket, self._table_shape(bucket))))
            for rows, bucket in pieces(int(batch.ends[-1]), self.buckets)
        ]

    def _host_logits(self, hidden: torch.Tensor) -> torch.Tensor:
        parts = []
        for rows, bucket in pieces(len(hidden), self._row_buckets):
            padded = torch.nn.functional.pad(hidden[rows.start : rows.stop], (0, 0, 0, bucket - len(rows)))
            logits, _ = self._head(padded, np.arange(bucket, dtype=np.int32))
            parts.append(logits.cpu()[: len(rows)])
        return torch.cat(parts)

    def _table_shape(self, tokens: int) -> tuple[int, int]:
        return min(tokens, self._most_requests), self._first_slots.shape[1]

    def _buckets_up_to(self, count: int) -> list[int]:
        return self.buckets[: self.buckets.index(bucket_for(count, self.buckets)) + 1]
