"""Pipeline parallelism: each stage has some of the layers, and sends their results to the next.

All stages get the same schedule and cut it into the same launches. So each knows the shapes that it will receive, and
every transfer is that of a whole bucket.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from vllm.distributed import get_pp_group
from vllm.sequence import IntermediateTensors
from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT, ModelRunnerOutput

from systolic.integrations._serving import upload
from systolic.integrations.vllm.batch import Span
from systolic.integrations.vllm.model import Extension
from systolic.integrations.vllm.runner import Runner


class Stage(Extension):
    def __init__(self, config: Any, model: Any) -> None:
        self._group = get_pp_group()
        self._one_row: dict[str, torch.Tensor] = {}
        if not self._group.is_first_rank:
            blank = model.make_empty_intermediate_tensors(1, config.model_config.dtype, torch.device("cpu"))
            self._one_row = dict(sorted(blank.tensors.items()))
        if not self._group.is_last_rank:
            model.register_forward_hook(_as_tuple)
        self._received: dict[int, list[torch.Tensor]] = {}
        self._sends: list[Any] = []
        self._earlier_sends: list[Any] = []

    def prepare(self, schedule: Any, spans: Sequence[Span]) -> None:
        # The last step's sends go on during this one.
        for send in self._earlier_sends:
            send.wait()
        self._earlier_sends, self._sends = self._sends, []

    def inputs(self, spans: Sequence[Span], rows: int) -> list[torch.Tensor]:
        if rows not in self._received:
            self._received[rows] = [upload(row.new_zeros(rows, *row.shape[1:])) for row in self._one_row.values()]
        for tensor in self._received[rows]:
            dist.recv(tensor, self._group.prev_rank, self._group.device_group)
        return self._received[rows]

    def take(self, inputs: Iterator[torch.Tensor], arguments: dict[str, Any]) -> None:
        received = {name: next(inputs) for name in self._one_row}
        arguments["intermediate_tensors"] = IntermediateTensors(received) if received else None

    def launched(self, result: Any) -> None:
        if not self._group.is_last_rank:
            self._sends += [dist.isend(tensor, self._group.next_rank, self._group.device_group) for tensor in result]


class EarlierStageRunner(Runner):
    """Only the last stage has the head, and chooses tokens."""

    def warm_up(self) -> None:
        self.launcher.warm_up()
        torch.accelerator.synchronize()

    def sample(self, grammar: Any) -> ModelRunnerOutput:
        return EMPTY_MODEL_RUNNER_OUTPUT


def _as_tuple(_model: object, _inputs: object, result: Any) -> tuple[torch.Tensor, ...]:
    return tuple(tensor.contiguous() for _, tensor in sorted(result.tensors.items()))
