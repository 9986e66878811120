"""Models that give a prompt one vector: its embedding, or its scores for some classes.

vLLM's poolers make tensors of each batch's own sizes. So the rows are summed here, and only the poolers' heads run.
"""

import inspect
import types
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from vllm.model_executor.layers.attention import EncoderOnlyAttention
from vllm.model_executor.layers.pooler.seqwise import CLSPool, LastPool, MeanPool, SequencePooler
from vllm.pooling_params import PoolingParams
from vllm.v1.outputs import ModelRunnerOutput

from systolic.integrations._programs import Programs
from systolic.integrations._serving import bucket_for, buckets, pieces
from systolic.integrations._steps import Weights
from systolic.integrations.vllm import batch, limits
from systolic.integrations.vllm.batch import Request, Span
from systolic.integrations.vllm.launcher import Launch, Launcher
from systolic.integrations.vllm.model import Extension, PagedModel
from systolic.integrations.vllm.pending import Download

# The positions of a prompt whose hidden states are averaged.
_POOLED = {CLSPool: slice(1), LastPool: slice(-1, None), MeanPool: slice(None)}


def task_of(config: Any, model: Any) -> str:
    task: str = config.model_config.get_pooling_task(tuple(model.pooler.get_supported_tasks()))
    if task not in ("embed", "classify"):
        raise limits.refusal(f"the pooling task {task}", "serve embed or classify")
    return task


def is_encoder(model: torch.nn.Module) -> bool:
    return any(isinstance(layer, EncoderOnlyAttention) for layer in model.modules())


class EncoderLauncher(Launcher):
    """An encoder's tokens attend to later ones too, so a launch holds whole prompts."""

    def __init__(self, config: Any, model: PagedModel, page_size: int) -> None:
        super().__init__(config, model, page_size)
        if config.scheduler_config.enable_chunked_prefill:
            raise limits.refusal("chunked prefill for encoders", "leave out --enable-chunked-prefill")
        self.token_buckets += [
            size for size in buckets(config.model_config.max_model_len) if size > self.token_buckets[-1]
        ]

    def cut(self, spans: Sequence[Span]) -> list[tuple[list[Span], int]]:
        parts: list[list[Span]] = []
        counts: list[int] = []
        for span in spans:
            if not parts or counts[-1] + len(span.positions) > self.token_buckets[-1]:
                parts.append([])
                counts.append(0)
            parts[-1].append(span)
            counts[-1] += len(span.positions)
        return [(part, bucket_for(count, self.token_buckets)) for part, count in zip(parts, counts, strict=True)]


class TokenTypes(Extension):
    """Tells a cross-encoder where the second of its two texts begins."""

    @staticmethod
    def is_needed_by(model: torch.nn.Module) -> bool:
        return "token_type_ids" in inspect.signature(model.forward).parameters

    def inputs(self, spans: Sequence[Span], rows: int) -> Sequence[np.ndarray]:
        kinds = np.zeros(rows, np.int32)
        for first_row, (request, positions) in batch.with_first_rows(spans):
            if (second := (request.params.extra_kwargs or {}).get("compressed_token_type_ids")) is not None:
                kinds[first_row : first_row + len(positions)] = np.array(positions) >= second
        return [kinds]

    def take(self, inputs: Iterator[torch.Tensor], arguments: dict[str, Any]) -> None:
        arguments["token_type_ids"] = next(inputs)


class Pooling:
    def __init__(self, config: Any, launcher: Launcher) -> None:
        model = launcher.model.module
        self._task, self._row_buckets = task_of(config, model), launcher.row_buckets
        self._most_requests = config.scheduler_config.max_num_seqs
        self._heads: list[Any] = []
        pooler = getattr(model.pooler, "poolers_by_task", {}).get(self._task, model.pooler)
        # BERT's classifier pools by another pooler, which has a head of its own.
        while type(pooler).forward is SequencePooler.forward:
            self._heads.insert(0, pooler.head)
            pooler = pooler.pooling
        if type(pooler) not in _POOLED or not self._heads:
            raise limits.refusal(f"pooling by {type(pooler).__name__}")
        if type(pooler) is not LastPool and config.cache_config.enable_prefix_caching:
            raise limits.refusal("the prefix cache with any pooling but LAST", "give --no-enable-prefix-caching")
        self._pooled, self._weights = _POOLED[type(pooler)], Weights(model)
        self._sum, self._head = Programs(self._sum_rows), Programs(self._run_heads, self._weights.tensors)
        self._sums = weakref.WeakKeyDictionary[Request, np.ndarray]()

    def warm_up(self, launches: Sequence[Launch]) -> None:
        for launch in launches:
            (sums,) = self._start_sums(launch).wait()
        self._width = sums.shape[1]
        for rows in self._row_buckets:
            self._vectors([], rows)

    def finish(self, launches: Sequence[Launch], output: ModelRunnerOutput, _masks: object) -> ModelRunnerOutput:
        ended = []
        for launch, download in [(each, self._start_sums(each)) for each in launches]:
            for (request, positions), row in zip(launch.spans, download.wait()[0], strict=False):
                # After a preemption a prompt begins again.
                self._sums[request] = row + (self._sums.get(request, 0) if positions.start else 0)
                if positions.stop == request.prompt_length:
                    ended.append(request)
        vectors: dict[str, torch.Tensor] = {}
        for part, bucket in pieces(len(ended), self._row_buckets):
            vectors |= self._vectors(ended[part.start : part.stop], bucket)
        output.pooler_output = [vectors.get(name) for name in output.req_ids]
        return output

    def _start_sums(self, launch: Launch) -> Download:
        # Rows that are not pooled go to one more sum, which nobody reads.
        owners = np.full(len(launch.hidden), self._sum_count(launch.hidden) - 1, np.int32)
        for index, (first_row, (request, positions)) in enumerate(batch.with_first_rows(launch.spans)):
            pooled = range(request.prompt_length)[self._pooled]
            rows = owners[first_row : first_row + len(positions)]
            rows[max(pooled.start - positions.start, 0) : max(pooled.stop - positions.start, 0)] = index
        return Download(self._sum(launch.hidden, owners))

    def _sum_count(self, hidden: torch.Tensor) -> int:
        return min(len(hidden), int(self._most_requests)) + 1

    def _sum_rows(self, hidden: torch.Tensor, owners: torch.Tensor) -> torch.Tensor:
        sums = hidden.new_zeros(self._sum_count(hidden), hidden.shape[1], dtype=torch.float32)
        return sums.index_add(0, owners, hidden.float())

    def _vectors(self, requests: Sequence[Request], rows: int) -> dict[str, torch.Tensor]:
        sums, counts = np.zeros((rows, self._width), np.float32), np.ones((rows, 1), np.float32)
        kept, activates = np.full((rows, 1), np.iinfo(np.int32).max, np.int32), np.zeros((rows, 1), np.bool_)
        for row, request in enumerate(requests):
            sums[row], counts[row] = self._sums.pop(request), len(range(request.prompt_length)[self._pooled])
            kept[row], activates[row] = request.params.dimensions or kept[row], bool(request.params.use_activation)
        vectors = self._head(sums, counts, kept, activates).cpu()
        return {each.name: vectors[row, : each.params.dimensions].clone() for row, each in enumerate(requests)}

    def _run_heads(
        self,
        sums: torch.Tensor,
        counts: torch.Tensor,
        kept: torch.Tensor,
        activates: torch.Tensor,
        *weights: torch.Tensor,
    ) -> torch.Tensor:
        with self._weights.replaced_by(weights):
            raw = self._through_heads(sums / counts, use_activation=False)
            if self._task == "embed" and self._heads[-1].activation:
                # An embedding is shortened before it is normalized.
                activated = self._heads[-1].activation(
                    raw.where(torch.arange(raw.shape[1], device=raw.device) < kept, 0)
                )
            else:
                activated = self._through_heads(sums / counts, use_activation=True)
            return torch.where(activates, activated, raw)

    def _through_heads(self, pooled: torch.Tensor, use_activation: bool) -> torch.Tensor:
        metadata = types.SimpleNamespace(pooling_params=[PoolingParams(use_activation=use_activation)] * len(pooled))
        for head in self._heads:
            pooled = head(pooled, metadata)
        return pooled
