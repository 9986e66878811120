"""The worker's view of the requests, and the arrays that describe their tokens to a step."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from systolic.integrations._steps import StepInputs, padding


@dataclasses.dataclass(eq=False)
class Request:
    name: str
    params: Any
    """vLLM's SamplingParams."""
    tokens: list[int]
    """The prompt, and then what has been generated."""
    prompt_length: int
    pages: list[int]
    cached: int
    """How many tokens have their keys in the cache when the step begins."""

    @property
    def generated(self) -> list[int]:
        return self.tokens[self.prompt_length :]


class Span(NamedTuple):
    """Consecutive tokens of one request."""

    request: Request
    positions: range


def apply_schedule(requests: dict[str, Request], schedule: Any) -> list[Span]:
    """Brings the requests up to date with vLLM's SchedulerOutput, and returns its work.

    The scheduler's order must be kept, as a request may share a prefix that an earlier one computes in this very step.
    """
    for name in schedule.finished_req_ids:
        requests.pop(name, None)
    for new in schedule.scheduled_new_reqs:
        prompt, (pages,) = new.prompt_token_ids, new.block_ids
        requests[new.req_id] = Request(
            new.req_id, new.sampling_params, list(prompt), len(prompt), list(pages), new.num_computed_tokens
        )
    known = schedule.scheduled_cached_reqs
    for name, blocks, cached, generated_count in zip(
        known.req_ids, known.new_block_ids, known.num_computed_tokens, known.num_output_tokens, strict=True
    ):
        request = requests[name]
        request.cached = cached
        del request.tokens[request.prompt_length + generated_count :]
        if name in known.resumed_req_ids:
            request.pages = []
        if blocks is not None:
            request.pages += blocks[0]
    scheduled = ((requests[name], count) for name, count in schedule.num_scheduled_tokens.items())
    return [Span(request, range(request.cached, request.cached + count)) for request, count in scheduled]


def within(spans: Sequence[Span], rows: range) -> Iterator[Span]:
    """The parts of the spans that fall in these rows, when they are laid end to end."""
    first_row = 0
    for request, positions in spans:
        if part := positions[max(rows.start - first_row, 0) : max(rows.stop - first_row, 0)]:
            yield Span(request, part)
        first_row += len(positions)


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
