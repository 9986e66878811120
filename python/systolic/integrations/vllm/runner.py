"""Runs what vLLM's scheduler asks for, with programs that were all compiled at the start."""

from typing import Any

import torch
from vllm.v1.outputs import ModelRunnerOutput

from systolic.integrations.vllm import batch
from systolic.integrations.vllm.batch import Request
from systolic.integrations.vllm.generation import Generation, Outcome, grammar_masks
from systolic.integrations.vllm.launcher import MOST_LOGIT_ROWS, Launch, Launcher
from systolic.integrations.vllm.model import PagedModel

__all__ = ["MOST_LOGIT_ROWS", "Runner"]


class Runner:
    def __init__(self, config: Any, model: PagedModel, page_size: int) -> None:
        self.model, self.launcher = model, Launcher(config, model, page_size)
        self.token_buckets, self.step_inputs = self.launcher.token_buckets, self.launcher.step_inputs
        self._generation = Generation(config, self.launcher)
        self.requests: dict[str, Request] = {}
        self._schedule: Any = None
        self._launched: list[Launch] = []

    def warm_up(self) -> None:
        """Launches each program on padding alone."""
        self._generation.warm_up(self.launcher.warm_up())
        torch.accelerator.synchronize()

    def launch(self, schedule: Any) -> None:
        """Starts the model on a SchedulerOutput, and does not wait."""
        spans = batch.apply_schedule(self.requests, schedule)
        for extension in self.model.extensions:
            extension.prepare(schedule, spans)
        self._schedule, self._launched = schedule, self.launcher.run(spans)

    def sample(self, grammar: Any) -> ModelRunnerOutput | Outcome:
        """Ends the step that was launched. With asynchronous scheduling, it does not wait for that."""
        names = list(self._schedule.num_scheduled_tokens)
        output = ModelRunnerOutput(req_ids=names, req_id_to_index={name: index for index, name in enumerate(names)})
        return self._generation.finish(self._launched, output, grammar_masks(self._schedule, grammar))
