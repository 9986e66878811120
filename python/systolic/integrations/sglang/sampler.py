"""Chooses tokens on the device, for a temperature, top-k, top-p and min-p. Those are data, not part of a program."""

import functools
from typing import Any

import torch

from systolic.integrations._programs import Programs

_OPTIONS = 5
_BITS_UP_TO_ONE = 30


def _least_kept(weights: torch.Tensor, top_k: torch.Tensor, top_p: torch.Tensor) -> torch.Tensor:
    """The weight at which the heaviest tokens reach either limit. SGLang measures both on the whole distribution.

    Floats that are not negative are ordered as their bits are. Finding those one by one is cheaper than a sort.
    """
    mass, bits = top_p * weights.sum(1, keepdim=True), torch.zeros_like(top_k, dtype=torch.int32)
    for place in reversed(range(_BITS_UP_TO_ONE)):
        raised = bits + (1 << place)
        kept = weights >= raised.view(torch.float32)
        has_mass = (top_p < 1) & (weights.where(kept, 0).sum(1, keepdim=True) > mass)
        bits = raised.where(has_mass | (kept.sum(1, keepdim=True, dtype=torch.int32) >= top_k), bits)
    return bits.view(torch.float32)


def _draw(logits: torch.Tensor, options: torch.Tensor, *, truncates: bool) -> torch.Tensor:
    temperature, top_k, top_p, min_p, uniform = options.split(1, 1)
    weights = ((logits - logits.amax(1, keepdim=True)) / temperature).exp()
    if truncates:
        weights = weights.where(weights >= _least_kept(weights, top_k, top_p).maximum(min_p), 0)
    # The sums are rounded in groups, so they may rise even at a token that has no weight.
    reached = weights.cumsum(1).where(weights > 0, -1)
    drawn = (reached >= uniform * reached.amax(1, keepdim=True)).int().argmax(1)
    # A top-k of 1 is how SGLang says greedy, and then ties must not be drawn from.
    return logits.argmax(1).where(top_k[:, 0] == 1, drawn)


class Sampler:
    def __init__(self) -> None:
        self._draw = {each: Programs(functools.partial(_draw, truncates=each)) for each in (False, True)}

    def warm_up(self, logits: torch.Tensor) -> None:
        for draw in self._draw.values():
            draw(logits, torch.ones(len(logits), _OPTIONS))

    def draw(self, logits: torch.Tensor, sampling: Any, sequences: slice) -> torch.Tensor:
        """A token for each row. The first rows are these sequences of a SamplingBatchInfo; the rest are padding."""
        # SGLang seeds the host's generator alike on every rank, so they all choose the same tokens.
        uniform = torch.rand(len(sampling.top_ks))
        columns = sampling.temperatures[:, 0], sampling.top_ks.float(), sampling.top_ps, sampling.min_ps, uniform
        options = torch.ones(len(logits), _OPTIONS)
        options[: sequences.stop - sequences.start] = torch.stack(columns, 1)[sequences]
        tokens: torch.Tensor = self._draw[sampling.facts.truncates](logits, options)
        return tokens
