"""Runs what vLLM's scheduler asks for, with programs that were all compiled at the start."""

from typing import Any

import torch
from vllm.v1.outputs import DraftTokenIds, ModelRunnerOutput

from systolic.integrations.vllm import batch, versions
from systolic.integrations.vllm.batch import Request, Span
from systolic.integrations.vllm.drafts import Drafter
from systolic.integrations.vllm.generation import Generation, Outcome, grammar_masks
from systolic.integrations.vllm.launcher import Launch, Launcher
from systolic.integrations.vllm.model import PagedModel
from systolic.integrations.vllm.pooling import EncoderLauncher, Pooling, is_encoder


class Runner:
    def __init__(self, config: Any, model: PagedModel, page_size: int, drafter: Drafter | None = None) -> None:
        self.model, self.drafter = model, drafter
        self.launcher = (EncoderLauncher if is_encoder(model.module) else Launcher)(config, model, page_size)
        self.token_buckets, self.step_inputs = self.launcher.token_buckets, self.launcher.step_inputs
        ending = Pooling if config.model_config.runner_type == "pooling" else Generation
        self._ending: Pooling | Generation = ending(config, self.launcher)
        self.requests: dict[str, Request] = {}
        self._schedule: Any = None
        self._spans: list[Span] = []
        self._launched: list[Launch] = []
        self._failure: Exception | None = None

    def warm_up(self) -> None:
        """Launches each program on padding alone."""
        self._ending.warm_up(self.launcher.warm_up())
        if self.drafter:
            self.drafter.warm_up()
        torch.accelerator.synchronize()

    def launch(self, schedule: Any) -> None:
        """Starts the model on a SchedulerOutput, and does not wait."""
        if self._failure:
            # vLLM launches a step before it reads the last one's error, and the requests lack that one's tokens.
            raise self._failure
        spans = batch.apply_schedule(self.requests, schedule)
        for extension in self.model.extensions:
            extension.prepare(schedule, spans)
        self._schedule, self._spans, self._launched = schedule, spans, self.launcher.run(spans)

    def sample(self, grammar: Any) -> ModelRunnerOutput | Outcome:
        """Ends the step that was launched. With asynchronous scheduling, it does not wait for that."""
        output = versions.blank_output(list(self._schedule.num_scheduled_tokens))
        try:
            return self._ending.finish(self._launched, output, grammar_masks(self._schedule, grammar))
        except Exception as error:
            self._failure = error
            raise

    def propose(self) -> DraftTokenIds | None:
        """Drafts for the requests of the step that has ended."""
        if not self.drafter:
            return None
        drafts = self.drafter.propose(self._spans, self._schedule.num_spec_tokens_to_schedule)
        return DraftTokenIds([request.name for request in drafts], list(drafts.values()))
