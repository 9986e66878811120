"""Chooses tokens on the device. Options are data, so the programs depend only on the count of rows.

Each stage is a program of its own, which is skipped unless a row needs it. A greedy batch runs none of them.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from vllm.sampling_params import MAX_LOGPROB_TOKEN_IDS

from systolic.integrations._programs import Programs
from systolic.integrations._serving import upload
from systolic.integrations.vllm import versions
from systolic.integrations.vllm.batch import Request
from systolic.integrations.vllm.edits import allowed_tokens, edits_for
from systolic.integrations.vllm.pending import Download

_EDITS_PER_LAUNCH = 2048
_BITS_UP_TO_ONE = 30


class Scores(NamedTuple):
    """One position's logprobs. The first is the chosen token's."""

    tokens: np.ndarray
    logprobs: np.ndarray
    rank: int


class Scoring:
    """Logprobs on their way from the device."""

    def __init__(self, results: Download, wanted: Sequence[int | Sequence[int]]) -> None:
        self._results, self._wanted = results, wanted

    def wait(self) -> list[Scores]:
        listed, of_listed, ranks, of_best, best = self._results.wait()

        def row_scores(row: int, others: int | Sequence[int]) -> Scores:
            if not isinstance(others, int):
                return Scores(listed[row, : 1 + len(others)], of_listed[row, : 1 + len(others)], ranks[row])
            kept = slice(None if others == -1 else others)
            tokens = np.append(listed[row, 0], best[row, kept])
            return Scores(tokens, np.append(of_listed[row, 0], of_best[row, kept]), ranks[row])

        return [row_scores(row, others) for row, others in enumerate(self._wanted)]


def _with_likeliest(logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return logits, logits.argmax(1)


def _mask(logits: torch.Tensor, allowed: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return _with_likeliest(logits.where(allowed, -math.inf))


def _edit(logits: torch.Tensor, places: torch.Tensor, amounts: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    (rows, tokens), (bias, repetition, penalty) = places.unbind(1), amounts.unbind(1)
    biased = logits[rows, tokens] + bias
    lowered = torch.where(biased > 0, biased / repetition, biased * repetition)
    return _with_likeliest(logits.index_put((rows, tokens), lowered - penalty))


def _weigh(logits: torch.Tensor, temperature: torch.Tensor, min_p: torch.Tensor) -> torch.Tensor:
    """Probabilities as fractions of the largest."""
    weights = ((logits - logits.amax(1, keepdim=True)) / temperature).exp()
    return weights.where(weights >= min_p, 0)


def _truncate(weights: torch.Tensor, limit: torch.Tensor, limits_mass: torch.Tensor) -> torch.Tensor:
    """Keeps the heaviest tokens, and their equals, until they reach a count or a fraction of the mass.

    Floats that are not negative are ordered as their bits are. Finding the threshold bit by bit is cheaper than a sort.
    """
    shares, bits = weights.where(limits_mass, 1), weights.view(torch.int32)
    needed = torch.where(limits_mass, limit * weights.sum(1, keepdim=True), limit).clamp(min=1)
    threshold = torch.zeros_like(bits[:, :1])
    for place in reversed(range(_BITS_UP_TO_ONE)):
        raised = threshold + (1 << place)
        threshold = raised.where(shares.where(bits >= raised, 0).sum(1, keepdim=True) >= needed, threshold)
    return weights.where(bits >= threshold, 0)


def _restore(logits: torch.Tensor, weights: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
    """Gives a weight to each of a row's best tokens, since top-k keeps even those whose weights have underflowed."""
    nearness = 1 / (1 + (logits.amax(1, keepdim=True) - logits))
    return weights.maximum(_truncate(nearness, counts, torch.zeros_like(counts, dtype=torch.bool)))


def _process(
    logits: torch.Tensor, temperature: torch.Tensor, weights: torch.Tensor, limited: torch.Tensor
) -> torch.Tensor:
    """The logits that are drawn from. In a row without limits, a weight of 0 has only underflowed."""
    return (logits / temperature).where((weights > 0) | ~limited, -math.inf)


def _draw(weights: torch.Tensor, uniform: torch.Tensor, likeliest: torch.Tensor) -> torch.Tensor:
    """A row whose uniform number is negative is greedy."""
    # The sums are rounded in groups, so they may rise even at a token that has no weight.
    reached = weights.cumsum(1).where(weights > 0, -1)
    drawn = (reached >= uniform * reached.amax(1, keepdim=True)).int().argmax(1)
    return drawn.where(uniform[:, 0] >= 0, likeliest)


def _score(
    logits: torch.Tensor, chosen: torch.Tensor, others: torch.Tensor, *, count: int, normalizes: bool
) -> tuple[torch.Tensor, ...]:
    """The listed tokens, their scores, the rank of the chosen one, and the best scores with their tokens."""
    scores, listed = logits.log_softmax(1) if normalizes else logits, torch.cat([chosen[:, None], others], 1)
    of_listed = scores.gather(1, listed)
    ranks = (scores >= of_listed[:, :1]).sum(1, dtype=torch.int32)
    return listed, of_listed, ranks, *scores.topk(min(count, scores.shape[1]))


def _column(values: Sequence[float], rows: int, padding: float) -> np.ndarray:
    column = np.full((rows, 1), padding, np.float32)
    column[: len(values), 0] = values
    return column


class Sampler:
    def __init__(self, model_config: Any) -> None:
        # Seeded alike on every rank, since each must choose the same tokens.
        self._generator = np.random.default_rng(model_config.seed % 2**64)
        most = model_config.get_vocab_size() if model_config.max_logprobs == -1 else model_config.max_logprobs
        normalizes = model_config.logprobs_mode.endswith("logprobs")
        self._process = Programs(_process) if model_config.logprobs_mode.startswith("processed") else None
        self._score = Programs(functools.partial(_score, count=max(most, 1), normalizes=normalizes))
        self._mask, self._edit = Programs(_mask), Programs(_edit)
        self._weigh, self._truncate, self._draw = Programs(_weigh), Programs(_truncate), Programs(_draw)
        self._restore = Programs(_restore)
        self._mask_always = None
        if masked := versions.masked_tokens(model_config):
            allowed = np.isin(np.arange(model_config.get_vocab_size()), masked, invert=True)
            self._mask_always = Programs(_mask, [upload(allowed)])

    def warm_up(self, logits: torch.Tensor, likeliest: torch.Tensor) -> None:
        """Launches every stage for this count of rows."""
        ones = _column([], len(logits), 1)
        if self._mask_always:
            self._mask_always(logits)
        self._mask(logits, np.ones(logits.shape, np.bool_))
        self._edit(logits, np.zeros((_EDITS_PER_LAUNCH, 2), np.int32), np.ones((_EDITS_PER_LAUNCH, 3), np.float32))
        weights = self._truncate(self._weigh(logits, ones, ones), ones, np.array(True))
        self._draw(weights, ones, likeliest)
        if self._process:
            self._process(logits, ones, self._restore(logits, weights, ones), ones > 0)
        self.score(logits, likeliest, []).wait()

    def choose(
        self,
        logits: torch.Tensor,
        likeliest: torch.Tensor,
        requests: Sequence[Request],
        grammars: Sequence[np.ndarray | None],
    ) -> tuple[torch.Tensor, Scoring | None]:
        """The next token of each request, and its logprobs if any asks for them. The rows beyond them are padding."""
        options = [request.params for request in requests]
        is_scored = any(each.num_logprobs is not None for each in options)
        if self._mask_always:
            # As in vLLM, even the raw logprobs are those of the tokens that remain.
            logits, likeliest = self._mask_always(logits)
        processed, tokens = self._constrain(logits, likeliest, requests, grammars)
        if any(each.temperature > 0 for each in options):
            temperatures = _column([each.temperature or 1 for each in options], len(logits), 1)
            weights, limited = self._weights(processed, temperatures, options)
            tokens = self._draw(weights, _column([self._uniform(each) for each in requests], len(logits), 0), tokens)
            if is_scored and self._process:
                # The other limits drop a token that has no weight.
                counts = [each.top_k if each.top_p == 1 and not each.min_p else 1 for each in options]
                if max(counts) > 1:
                    weights = self._restore(processed, weights, _column(counts, len(logits), 1))
                processed = self._process(processed, temperatures, weights, limited)
        if not is_scored:
            return tokens, None
        wanted = [each.logprob_token_ids or each.logprobs or 0 for each in options]
        return tokens, self.score(processed if self._process else logits, tokens, wanted)

    def score(
        self, logits: torch.Tensor, chosen: torch.Tensor | np.ndarray, wanted: Sequence[int | Sequence[int]]
    ) -> Scoring:
        """Beside its chosen token, a row wants a list of tokens, or a count of the likeliest, which is -1 for all."""
        listed = np.zeros((len(logits), MAX_LOGPROB_TOKEN_IDS), np.int64)
        for row, others in enumerate(wanted):
            if not isinstance(others, int):
                listed[row, : len(others)] = others
        return Scoring(Download(*self._score(logits, chosen, listed)), wanted)

    def _constrain(
        self,
        logits: torch.Tensor,
        likeliest: torch.Tensor,
        requests: Sequence[Request],
        grammars: Sequence[np.ndarray | None],
    ) -> tuple[torch.Tensor, torch.Tensor]:
        vocabulary = logits.shape[1]
        masks = [allowed_tokens(request, bits, vocabulary) for request, bits in zip(requests, grammars, strict=True)]
        if any(mask is not None for mask in masks):
            allowed = np.ones(logits.shape, np.bool_)
            for row, mask in enumerate(masks):
                allowed[row] = True if mask is None else mask
            logits, likeliest = self._mask(logits, allowed)
        edits = [
            (row, *edit) for row, request in enumerate(requests) for edit in edits_for(request, masks[row], vocabulary)
        ]
        for start in range(0, len(edits), _EDITS_PER_LAUNCH):
            # Copies of an edit fill the table. They all write the same value.
            table = np.resize(np.array(edits[start : start + _EDITS_PER_LAUNCH]), (_EDITS_PER_LAUNCH, len(edits[0])))
            logits, likeliest = self._edit(logits, table[:, :2].astype(np.int32), table[:, 2:].astype(np.float32))
        return logits, likeliest

    def _weights(
        self, logits: torch.Tensor, temperatures: np.ndarray, options: Sequence[Any]
    ) -> tuple[torch.Tensor, np.ndarray]:
        """Also says which rows have a limit."""
        rows, vocabulary = logits.shape
        min_p = _column([each.min_p for each in options], rows, 0)
        counts = _column([each.top_k if 0 < each.top_k < vocabulary else math.inf for each in options], rows, math.inf)
        masses = _column([each.top_p if each.top_p < 1 else math.inf for each in options], rows, math.inf)
        weights = self._weigh(logits, temperatures, min_p)
        for limits, limits_mass in ((counts, False), (masses, True)):
            if limits.min() < math.inf:
                weights = self._truncate(weights, limits, np.array(limits_mass))
        return weights, (min_p > 0) | np.isfinite(counts) | np.isfinite(masses)

    def _uniform(self, request: Request) -> float:
        """With a seed it depends on nothing but the position, so neither on the batch nor on preemption."""
        if not request.params.temperature:
            return -1
        if request.params.seed is None:
            return self._generator.random()
        return np.random.default_rng([request.params.seed % 2**64, len(request.tokens)]).random()
