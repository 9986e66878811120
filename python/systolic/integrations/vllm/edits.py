"""What a request's options do to its logits, worked out on the host: a mask, and changes to a few tokens."""

import collections
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from systolic.integrations.vllm.batch import Request


class Edit(NamedTuple):
    """The bias is added, then the logit is lowered by the factor `repetition`, and then `penalty` is subtracted."""

    token: int
    bias: float
    repetition: float
    penalty: float


def allowed_tokens(request: Request, grammar_bits: np.ndarray | None, vocabulary: int) -> np.ndarray | None:
    """A mask over the vocabulary, or None for all of it."""
    allowed = None
    if grammar_bits is not None:
        allowed = np.unpackbits(grammar_bits.view(np.uint8), count=vocabulary, bitorder="little").view(np.bool_)
    if request.params.allowed_token_ids:
        listed = np.isin(np.arange(vocabulary), request.params.allowed_token_ids)
        allowed = listed if allowed is None else allowed & listed
    return allowed


def edits_for(request: Request, allowed: np.ndarray | None, vocabulary: int) -> list[Edit]:
    """At most one for each token."""
    params = request.params
    biases = (params.logit_bias or {}) | dict.fromkeys(_banned(request, allowed), -math.inf)
    repeated = set(request.tokens) if params.repetition_penalty != 1 else set()
    counts = collections.Counter(request.generated if params.frequency_penalty or params.presence_penalty else ())
    return [
        Edit(
            token,
            biases.get(token, 0),
            params.repetition_penalty if token in repeated else 1,
            params.presence_penalty + params.frequency_penalty * counts[token] if token in counts else 0,
        )
        for token in {*biases, *repeated, *counts}
        if 0 <= token < vocabulary
    ]


def _banned(request: Request, allowed: np.ndarray | None) -> Iterator[int]:
    params, generated_count = request.params, len(request.tokens) - request.prompt_length
    for *prefix, last in params.bad_words_token_ids or ():
        if len(prefix) <= generated_count and request.tokens[len(request.tokens) - len(prefix) :] == prefix:
            yield last
    if generated_count < params.min_tokens:
        stops = params.all_stop_token_ids
        # A grammar that is complete allows nothing else.
        if allowed is None or not stops.issuperset(np.flatnonzero(allowed).tolist()):
            yield from stops
