"""The worker's view of the requests, and the arrays that describe their tokens to a step."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from systolic.integrations._steps import StepInputs, padding
from systolic.integrations.vllm import versions


@dataclasses.dataclass(eq=False)
class Request:
    name: str
    params: Any
    """vLLM's SamplingParams or PoolingParams."""
    tokens: list[int]
    """The prompt, what has been generated, and then the drafts."""
    prompt_length: int
    pages: list[int]
    cached: int
    """How many tokens have their keys in the cache when the step begins."""
    adapter: Any = None
    """vLLM's LoRARequest."""
    images: Sequence[Any] = ()
    """vLLM's MultiModalFeatureSpecs."""
    drafts: list[int] = dataclasses.field(default_factory=list)
    """Guesses at the next tokens, which the step checks."""

    @property
    def settled(self) -> int:
        """How many tokens are not drafts."""
        return len(self.tokens) - len(self.drafts)

    def up_to(self, position: int) -> "Request":
        """As it would be if that token were its last."""
        if position + 1 == len(self.tokens):
            return self
        return dataclasses.replace(self, tokens=self.tokens[: position + 1], drafts=[])

    @property
    def generated(self) -> list[int]:
        return self.tokens[self.prompt_length :]


class Span(NamedTuple):
    """Consecutive tokens of one request."""

    request: Request
    positions: range


class Row(NamedTuple):
    """A row of a launch."""

    number: int
    request: Request
    position: int


def apply_schedule(requests: dict[str, Request], schedule: Any) -> list[Span]:
    """Brings the requests up to date with vLLM's SchedulerOutput, and returns its work.

    The scheduler's order must be kept, as a request may share a prefix that an earlier one computes in this very step.
    """
    for name in schedule.finished_req_ids:
        requests.pop(name, None)
    for new in schedule.scheduled_new_reqs:
        prompt, params = new.prompt_token_ids, new.sampling_params or new.pooling_params
        # A model without a cache has no table of pages.
        pages = list(itertools.chain(*new.block_ids))
        requests[new.req_id] = Request(
            new.req_id,
            params,
            versions.known_tokens(new),
            len(prompt),
            pages,
            new.num_computed_tokens,
            new.lora_request,
            new.mm_features,
        )
    _update(requests, schedule.scheduled_cached_reqs)
    spans = []
    for name, count in schedule.num_scheduled_tokens.items():
        request, drafts = requests[name], schedule.scheduled_spec_decode_tokens.get(name, ())
        # The scheduler pads drafts with -1, which needs no row.
        request.drafts = list(itertools.takewhile(lambda token: token >= 0, drafts))
        request.tokens += request.drafts
        spans.append(Span(request, range(request.cached, request.cached + count - len(drafts) + len(request.drafts))))
    return spans


def _update(requests: dict[str, Request], known: Any) -> None:
    for name, tokens in versions.resumed(known):
        requests[name].pages, requests[name].tokens = [], tokens or requests[name].tokens
    for index, name in enumerate(known.req_ids):
        request = requests[name]
        request.cached = known.num_computed_tokens[index]
        # These come only to the stages of a pipeline, most of which choose no tokens.
        if known.new_token_ids and (new := known.new_token_ids[index]):
            request.tokens[request.cached : request.cached + len(new)] = new
        del request.tokens[request.prompt_length + known.num_output_tokens[index] :]
        request.pages += itertools.chain(*known.new_block_ids[index] or ())


def with_first_rows(spans: Sequence[Span]) -> Iterator[tuple[int, Span]]:
    """The spans are laid end to end."""
    first_row = 0
    for span in spans:
        yield first_row, span
        first_row += len(span.positions)


def last_rows(spans: Sequence[Span]) -> Iterator[Row]:
    """Those of each request's last settled token, and of its drafts."""
    for first_row, (request, positions) in with_first_rows(spans):
        for position in range(max(positions.start, request.settled - 1), positions.stop):
            yield Row(first_row + position - positions.start, request, position)


def row_numbers(rows: Sequence[Row], bucket: int) -> np.ndarray:
    numbers = np.zeros(bucket, np.int32)
    numbers[: len(rows)] = [row.number for row in rows]
    return numbers


def within(spans: Sequence[Span], rows: range) -> Iterator[Span]:
    """The parts of the spans that fall in these rows."""
    for first_row, (request, positions) in with_first_rows(spans):
        if part := positions[max(rows.start - first_row, 0) : max(rows.stop - first_row, 0)]:
            yield Span(request, part)


def step_inputs(spans: Sequence[Span], rows: int, table_shape: tuple[int, int], page_size: int) -> StepInputs:
    inputs, end = padding(rows, table_shape), 0
    for index, (request, span) in enumerate(spans):
        start, end = end, end + len(span)
        positions, pages = np.arange(span.start, span.stop), inputs.page_table[index]
        pages[: len(request.pages)] = request.pages
        inputs.tokens[start:end] = request.tokens[span.start : span.stop]
        inputs.positions[start:end] = positions
        inputs.slots[start:end] = pages[positions // page_size] * page_size + positions % page_size
        inputs.query_starts[index + 1 :] = end
        inputs.lengths[index] = span.stop
    return inputs
