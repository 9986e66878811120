"""Launches one model's programs, padded to the few sizes that were compiled at the start.

Attention is causal and reads the cache, so a step's tokens may be cut anywhere. A large step is several launches.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from systolic._runtime import startup
from systolic.integrations._programs import Programs
from systolic.integrations._serving import bucket_for, buckets, pieces
from systolic.integrations._steps import StepInputs
from systolic.integrations.vllm import batch
from systolic.integrations.vllm.batch import Row, Span
from systolic.integrations.vllm.model import PagedModel
from systolic.integrations.vllm.pending import PendingTokens

_MOST_TOKENS_PER_LAUNCH = 512
_FEWEST_LOGIT_ROWS = 8
MOST_LOGIT_ROWS = 128


class Launch(NamedTuple):
    spans: Sequence[Span]
    hidden: Any
    """What the model returned, with a row for each token and then padding."""


class Logits(NamedTuple):
    """The tensors have padding after the rows."""

    rows: Sequence[Row]
    logits: torch.Tensor
    likeliest: torch.Tensor


class Launcher:
    def __init__(self, config: Any, model: PagedModel, page_size: int) -> None:
        scheduler = config.scheduler_config
        self.model, self.page_size, self._most_requests = model, page_size, scheduler.max_num_seqs
        self._table_width = math.ceil(config.model_config.max_model_len / page_size)
        self.token_buckets = sorted(set(config.compilation_config.compile_sizes or ())) or _buckets(
            min(scheduler.max_num_batched_tokens, _MOST_TOKENS_PER_LAUNCH)
        )
        most_rows = scheduler.max_num_seqs * (1 + config.num_speculative_tokens)
        self.row_buckets = _buckets(min(max(most_rows, _FEWEST_LOGIT_ROWS), MOST_LOGIT_ROWS))
        self.pending = PendingTokens()
        self._step = Programs(model.step, [*model.caches, *model.weights])
        self._head = Programs(model.head, model.weights)

    def warm_up(self) -> list[Launch]:
        """Launches a step of each size, on padding alone."""
        for extension in self.model.extensions:
            extension.warm_up()
        return [self.step([], tokens) for tokens in self.token_buckets]

    def warm_up_head(self, launches: Sequence[Launch]) -> list[Logits]:
        """Returns logits of each count of rows."""
        found = {}
        for launch in launches:
            for rows in self.row_buckets_within(launch):
                found[rows] = self._head_of(launch, [], rows)
        return list(found.values())

    def row_buckets_within(self, launch: Launch) -> list[int]:
        most = bucket_for(min(len(launch.hidden), self.row_buckets[-1]), self.row_buckets)
        return [rows for rows in self.row_buckets if rows <= most]

    def cut(self, spans: Sequence[Span]) -> list[tuple[list[Span], int]]:
        """The spans of each launch, and its bucket."""
        count = sum(len(span.positions) for span in spans)
        return [(list(batch.within(spans, rows)), bucket) for rows, bucket in pieces(count, self.token_buckets)]

    def run(self, spans: Sequence[Span]) -> list[Launch]:
        """Does not wait."""
        return [self.step(part, bucket) for part, bucket in self.cut(spans)]

    def step(self, spans: Sequence[Span], bucket: int) -> Launch:
        tokens, *others = self.step_inputs(spans, bucket)
        extras = [each for extension in self.model.extensions for each in extension.inputs(spans, bucket)]
        hidden = self._step(self.pending.fill(spans, tokens), *others, *extras)
        for extension in self.model.extensions:
            extension.launched(hidden)
        return Launch(spans, hidden)

    def step_inputs(self, spans: Sequence[Span], tokens: int) -> StepInputs:
        return batch.step_inputs(spans, tokens, (min(tokens, self._most_requests), self._table_width), self.page_size)

    def logits(self, launch: Launch, rows: Sequence[Row]) -> Iterator[Logits]:
        for part, bucket in pieces(len(rows), self.row_buckets):
            yield self._head_of(launch, rows[part.start : part.stop], bucket)

    def _head_of(self, launch: Launch, rows: Sequence[Row], bucket: int) -> Logits:
        spans = [Span(row.request, range(row.position, row.position + 1)) for row in rows]
        extras = [each for extension in self.model.head_extensions for each in extension.inputs(spans, bucket)]
        return Logits(rows, *self._head(launch.hidden, batch.row_numbers(rows, bucket), *extras))


def _buckets(limit: int) -> list[int]:
    """A TPU does eight rows in the time of one. A CPU does not, so there a lone client gets programs of its own."""
    return sorted({*buckets(limit), *([] if startup.platform().is_accelerator else [1])})
