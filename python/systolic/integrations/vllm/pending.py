"""Tokens that have been chosen on the device and not yet read, so that a step can be launched before the last ends."""

from collections.abc import Sequence

import numpy as np
import torch

from systolic import tpu
from systolic.integrations._programs import Programs
from systolic.integrations.vllm import batch
from systolic.integrations.vllm.batch import Row, Span

UNKNOWN = -1


class Download:
    """Starts copying tensors to the host. A blocking read would also wait for the launches that come after this."""

    def __init__(self, *tensors: torch.Tensor) -> None:
        self._copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
        self._done = tpu.current_stream().record_event()

    def wait(self) -> list[np.ndarray]:
        """Any thread may call it."""
        self._done.synchronize()
        return [copy.numpy() for copy in self._copies]


def _fill(tokens: torch.Tensor, sources: torch.Tensor, chosen: torch.Tensor) -> torch.Tensor:
    return tokens.where(sources < 0, chosen[sources].to(tokens.dtype))


class PendingTokens:
    """Those of one step. Each stands as UNKNOWN at the end of its request's tokens."""

    def __init__(self) -> None:
        self._fill = Programs(_fill)
        self._groups: list[tuple[Sequence[Row], torch.Tensor]] = []

    def warm_up(self, token_buckets: Sequence[int], chosen: Sequence[torch.Tensor]) -> None:
        for tokens in token_buckets:
            for each in chosen:
                self._fill(np.zeros(tokens, np.int32), np.zeros(tokens, np.int32), each)

    def replace(self, groups: Sequence[tuple[Sequence[Row], torch.Tensor]]) -> None:
        """Each group has some requests' last rows, and the tokens that follow them."""
        self._groups = list(groups)
        for rows, _ in groups:
            for row in rows:
                row.request.tokens.append(UNKNOWN)

    def fill(self, spans: Sequence[Span], tokens: np.ndarray) -> torch.Tensor | np.ndarray:
        """A launch's tokens, with none unknown."""
        places = {row.request: row.number for row in batch.last_rows(spans) if tokens[row.number] == UNKNOWN}
        filled = tokens
        for rows, chosen in self._groups:
            if found := {places[row.request]: source for source, row in enumerate(rows) if row.request in places}:
                sources = np.full(len(tokens), -1, np.int32)
                sources[list(found)] = list(found.values())
                filled = self._fill(filled, sources, chosen)
        return filled
