"""Guesses at each request's next tokens, for speculative decoding. A wrong one costs only time."""

import collections
import sys
import weakref
from collections.abc import Sequence
from typing import Any, Protocol

from vllm.config import replace

from systolic.integrations.vllm import batch, weights
from systolic.integrations.vllm.batch import Request, Span
from systolic.integrations.vllm.launcher import Launcher
from systolic.integrations.vllm.pending import Download


class Drafter(Protocol):
    def warm_up(self) -> None: ...

    def propose(self, spans: Sequence[Span], count: int) -> dict[Request, list[int]]:
        """Follows every step, whose spans it is given, once that step's tokens have been added to the requests."""


class NgramDrafter:
    """Finds the longest ending of a request's tokens that occurred before, and proposes what followed it then."""

    def __init__(self, speculation: Any) -> None:
        self._lengths = range(speculation.prompt_lookup_max, speculation.prompt_lookup_min - 1, -1)
        # With a character for each token, the search is `str.find`.
        self._texts = weakref.WeakKeyDictionary[Request, str]()

    def warm_up(self) -> None:
        pass

    def propose(self, spans: Sequence[Span], count: int) -> dict[Request, list[int]]:
        return {span.request: self._continuation(span.request, count) for span in spans if _has_caught_up(span)}

    def _continuation(self, request: Request, count: int) -> list[int]:
        text = self._texts.get(request, "")
        text += "".join(chr(token % sys.maxunicode) for token in request.tokens[len(text) :])
        self._texts[request] = text
        for length in self._lengths:
            if (start := text.find(text[-length:], 0, -1)) >= 0:
                return request.tokens[start + length : start + length + count]
        return []


class ModelDrafter:
    """Runs a small model greedily. Each token goes to its next launch on the device, and all are read at the end.

    Its cache has the same pages as the target's. It fills them for every token, as later requests may share them.
    """

    def __init__(self, config: Any, launcher: Launcher) -> None:
        self.launcher, self._most_tokens = launcher, config.speculative_config.draft_model_config.max_model_len

    def warm_up(self) -> None:
        heads = self.launcher.warm_up_head(self.launcher.warm_up())
        self.launcher.pending.warm_up(self.launcher.token_buckets, [each.likeliest for each in heads])

    def propose(self, spans: Sequence[Span], count: int) -> dict[Request, list[int]]:
        launcher, downloads = self.launcher, []
        work = [
            self._span(span.request, span.positions.start, len(span.request.tokens))
            if _has_caught_up(span)
            else self._span(span.request, span.positions.start, span.positions.stop)
            for span in spans
        ]
        for _ in range(max(count, 1)):
            launches = launcher.run([span for span in work if span.positions])
            heads = [head for each in launches for head in launcher.logits(each, list(batch.last_rows(each.spans)))]
            launcher.pending.replace([(head.rows, head.likeliest) for head in heads])
            downloads += [(head.rows, Download(head.likeliest)) for head in heads]
            work = [self._span(row.request, row.position + 1, row.position + 2) for head in heads for row in head.rows]
        launcher.pending.replace([])
        drafts = collections.defaultdict(list)
        for rows, download in downloads:
            for row, token in zip(rows, download.wait()[0].tolist(), strict=False):
                drafts[row.request].append(token)
                row.request.tokens.pop()
        return {request: tokens[:count] for request, tokens in drafts.items()}

    def _span(self, request: Request, start: int, stop: int) -> Span:
        return Span(request, range(start, min(stop, self._most_tokens, len(request.pages) * self.launcher.page_size)))


def load_draft_model(config: Any) -> Any:
    speculation = config.speculative_config
    own = replace(config, model_config=speculation.draft_model_config, quant_config=None, lora_config=None)
    return weights.load_model(own, prefix="draft_model")


def _has_caught_up(span: Span) -> bool:
    """Whether the step left out no token but the request's last."""
    return span.positions.stop >= len(span.request.tokens) - 1
