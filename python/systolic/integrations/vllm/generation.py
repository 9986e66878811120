"""Ends a step of a model that generates: it chooses tokens, checks drafts, and gathers what requests asked for.

A token is chosen after each draft too, just as it would be without speculation, and a draft is accepted if it is the
token that was chosen before it. So drafts change neither greedy output nor any distribution.
"""

import collections
import itertools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from vllm.v1.outputs import AsyncModelRunnerOutput, LogprobsLists, LogprobsTensors, ModelRunnerOutput

from systolic.integrations.vllm import batch, versions
from systolic.integrations.vllm.batch import Request, Row
from systolic.integrations.vllm.launcher import Launch, Launcher
from systolic.integrations.vllm.pending import UNKNOWN, Download
from systolic.integrations.vllm.sampler import Sampler, Scores, Scoring


class _Choice(NamedTuple):
    """The tokens that follow some rows."""

    rows: Sequence[Row]
    tokens: torch.Tensor
    download: Download
    scoring: Scoring | None


class Outcome(AsyncModelRunnerOutput):
    """A step's results, on their way from the device. vLLM may ask for them on another thread, during a later step."""

    def __init__(self, output: ModelRunnerOutput, choices: Sequence[_Choice]) -> None:
        self.output, self._choices = output, choices
        """All but the tokens and their logprobs is there from the start."""
        self._drafts = {row.request: row.request.drafts for choice in choices for row in choice.rows}

    def accepted(self) -> dict[Request, list[int]]:
        """Waits for the new tokens of each request that gets any."""
        found: dict[Request, list[int]] = collections.defaultdict(list)
        for choice in self._choices:
            (tokens,) = choice.download.wait()
            for row, token in zip(choice.rows, tokens.tolist(), strict=False):
                if found[row.request] == self._drafts[row.request][: len(found[row.request])]:
                    found[row.request].append(token)
        return found

    def get_output(self) -> ModelRunnerOutput:
        output, tokens = self.output, {request.name: new for request, new in self.accepted().items()}
        output.sampled_token_ids = [tokens.get(name, []) for name in output.req_ids]
        scores = collections.defaultdict(list)
        for choice in self._choices:
            for row, each in zip(choice.rows, choice.scoring.wait() if choice.scoring else (), strict=False):
                scores[row.request.name].append(each)
        if scores:
            rows = [scores[name] for name in output.req_ids]
            starts = list(itertools.accumulate(map(len, rows), initial=0))
            output.logprobs = LogprobsLists(*_table(list(itertools.chain(*rows))), starts)
        return output

    def get_kv_connector_output(self) -> None:
        """`Transfers` adds that."""


class Generation:
    def __init__(self, config: Any, launcher: Launcher) -> None:
        self._launcher, self._sampler = launcher, Sampler(config.model_config)
        self._is_asynchronous = config.scheduler_config.async_scheduling
        self._prompt_scores = weakref.WeakKeyDictionary[Request, list[Scores]]()
        self._unread: Outcome | None = None

    def warm_up(self, launches: Sequence[Launch]) -> None:
        found = self._launcher.warm_up_head(launches)
        for _, logits, likeliest in found:
            self._sampler.warm_up(logits, likeliest)
        if self._is_asynchronous:
            self._launcher.pending.warm_up(self._launcher.token_buckets, [each.likeliest for each in found])

    def finish(
        self, launches: Sequence[Launch], output: ModelRunnerOutput, masks: dict[str, np.ndarray]
    ) -> ModelRunnerOutput | Outcome:
        """Each request whose tokens are all in the cache gets more. With a grammar, it has a mask for each of them."""
        self._read_last_step()
        choices: list[_Choice] = []
        for launch in launches:
            self._score_prompts(launch)
            choices += self._choose(launch, masks)
        for request in {row.request for choice in choices for row in choice.rows}:
            if _awaits_prompt_scores(request):
                table = _table(self._prompt_scores.pop(request, []))
                # A prompt of one token has no rows. NumPy gives those a stride of 0, which vLLM cannot serialize.
                tensors = (torch.from_numpy(each).clone(memory_format=torch.contiguous_format) for each in table)
                output.prompt_logprobs_dict[request.name] = LogprobsTensors(*tensors)
        outcome = Outcome(output, choices)
        if self._is_asynchronous:
            self._launcher.pending.replace([(choice.rows, choice.tokens) for choice in choices])
            self._unread = outcome
            return outcome
        for request, tokens in outcome.accepted().items():
            request.tokens[request.settled :], request.drafts = tokens, []
        return outcome.get_output()

    def _read_last_step(self) -> None:
        """Penalties need its tokens. This step's layers have been launched, so the device has work meanwhile."""
        if self._unread is not None:
            for request, (token,) in self._unread.accepted().items():
                # The scheduler may have discarded it.
                if request.tokens[-1] == UNKNOWN:
                    request.tokens[-1] = token
            self._unread = None

    def _choose(self, launch: Launch, masks: dict[str, np.ndarray]) -> Iterator[_Choice]:
        for rows, logits, likeliest in self._launcher.logits(launch, list(batch.last_rows(launch.spans))):
            requests = [row.request.up_to(row.position) for row in rows]
            bits = [
                masks[request.name][position + 1 - request.settled] if request.name in masks else None
                for _, request, position in rows
            ]
            tokens, scoring = self._sampler.choose(logits, likeliest, requests, bits)
            yield _Choice(rows, tokens, Download(tokens), scoring)

    def _score_prompts(self, launch: Launch) -> None:
        for rows, logits, _ in self._launcher.logits(launch, list(self._unscored_rows(launch))):
            following = np.zeros(len(logits), np.int64)
            following[: len(rows)] = [row.request.tokens[row.position + 1] for row in rows]
            wanted = [row.request.params.prompt_logprobs for row in rows]
            for row, scores in zip(rows, self._sampler.score(logits, following, wanted).wait(), strict=True):
                self._prompt_scores[row.request].append(scores)

    def _unscored_rows(self, launch: Launch) -> Iterator[Row]:
        for first_row, (request, positions) in batch.with_first_rows(launch.spans):
            if _awaits_prompt_scores(request):
                first = request.params.prompt_logprob_start or 0
                # After a preemption the same positions come again.
                start = max(positions.start, first + len(self._prompt_scores.setdefault(request, [])))
                for position in range(start, min(positions.stop, request.prompt_length - 1)):
                    yield Row(first_row + position - positions.start, request, position)


def grammar_masks(schedule: Any, grammar: Any) -> dict[str, np.ndarray]:
    """Splits a GrammarOutput, in which a request has a row, and another for each draft."""
    masks, end = {}, 0
    for name in grammar.structured_output_request_ids if grammar else ():
        start, end = end, end + versions.grammar_rows(schedule, grammar, name)
        masks[name] = grammar.grammar_bitmask[start:end]
    return masks


def _awaits_prompt_scores(request: Request) -> bool:
    return request.params.prompt_logprobs is not None and len(request.tokens) == request.prompt_length


def _table(rows: Sequence[Scores]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Tokens, logprobs and ranks. vLLM reads only as much of a row as its request asked for."""
    shape = len(rows), max((len(row.tokens) for row in rows), default=1)
    tokens, logprobs, ranks = np.zeros(shape, np.int32), np.zeros(shape, np.float32), np.zeros(len(rows), np.int32)
    for index, row in enumerate(rows):
        tokens[index, : len(row.tokens)], logprobs[index, : len(row.tokens)], ranks[index] = row
    return tokens, logprobs, ranks
