"""SGLang's model runner, divided between the host and the device.

The scheduler slices and joins small tensors of ever new sizes, each of which would be a new program on the device. So
it is told that its device is the CPU, once the weights are loaded. Only the executor's programs touch the real one.
"""

import dataclasses
import logging
import time
from typing import Any

import torch
from sglang.srt.layers.linear import RowParallelLinear, get_group_rank_size
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.model_executor.model_runner import ModelRunner, ModelRunnerOutput
from sglang.srt.runtime_context import get_parallel, get_schedule

from systolic import tpu
from systolic.integrations._steps import add_bias_on_every_rank, unpad_weights
from systolic.integrations.sglang import attention, experts, latent_attention, limits
from systolic.integrations.sglang.executor import Executor
from systolic.integrations.sglang.model import PagedModel

logger = logging.getLogger(__name__)


@dataclasses.dataclass
class _Sampled(LogitsProcessorOutput):
    """Tokens that were chosen on the device, in place of their logits."""

    tokens: torch.Tensor | None = None


class Runner(ModelRunner):
    _weights_may_be_padded = False

    def __init__(self, model_config: Any, **arguments: Any) -> None:
        limits.check_model(model_config)
        super().__init__(model_config, **arguments)
        self.device, self.forward_stream = "cpu", torch.cpu.Stream()
        self.sampler.tp_sync_group = get_parallel().tp_group.cpu_group

    def load_model(self) -> None:
        super().load_model()
        attention.add_windows(self.model, self.model_config.hf_text_config)
        experts.adopt(self.model)
        latent_attention.adopt(self.model)
        for layer in self.model.modules():
            if isinstance(layer, RowParallelLinear):
                rank, ranks = get_group_rank_size(layer.tp_group)
                if ranks > 1:
                    add_bias_on_every_rank(layer, rank)

    def init_cuda_graphs(self, capture_decode_cuda_graph: bool = True) -> None:
        """SGLang's moment for capturing graphs."""
        self.eager_runner = self.prefill_cuda_graph_runner = self.decode_cuda_graph_runner = None
        schedule, start = get_schedule(), time.perf_counter()
        self.paged_model = PagedModel(self.model, self.attn_backend)
        self._executor = Executor(
            self.paged_model,
            self.req_to_token_pool.req_to_token,
            self.page_size,
            schedule.chunked_prefill_size if schedule.chunked_prefill_size > 0 else schedule.max_prefill_tokens,
            self.max_running_requests,
        )
        logger.info("Compiling steps of %s tokens, for the %s runtime", self._executor.buckets, tpu.runtime())
        self._executor.warm_up()
        logger.info("Compiled in %.1f s", time.perf_counter() - start)

    def weight_update_scope(self) -> Any:
        self._weights_may_be_padded = True
        return super().weight_update_scope()

    def _forward_raw(self, forward_batch: Any, pp_proxy_tensors: None) -> ModelRunnerOutput:
        if self._weights_may_be_padded:
            # Here, since an update may come in many parts.
            unpad_weights(self.model)
            self._weights_may_be_padded = False
        if self._needs_logits(forward_batch):
            output = self._executor.logits(forward_batch)
        else:
            output = _Sampled(next_token_logits=None, tokens=self._executor.next_tokens(forward_batch))
        return ModelRunnerOutput(logits_output=output, can_run_graph=True)

    def sample(self, logits_output: Any, forward_batch: Any, **keywords: Any) -> Any:
        if isinstance(logits_output, _Sampled):
            return logits_output.tokens
        return super().sample(logits_output, forward_batch, **keywords)

    def _needs_logits(self, forward_batch: Any) -> bool:
        sampling = forward_batch.sampling_info
        return bool(
            forward_batch.return_logprob
            or forward_batch.is_prefill_only
            or sampling.facts.edits_logits
            or sampling.facts.seeded
            or sampling.sampling_mask_batch_indices is not None
            or self.sampling_observer
            or self.forward_observer
        )
