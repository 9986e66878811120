"""VeRL's FSDP2 engine, with micro-batches of a few fixed shapes.

VeRL's own packs sequences for FlashAttention, and slices each response out on the device, so that nearly every step
would have new sizes. This one pads them on the right, where causal attention needs no mask. The model, the
log-probabilities and their gradients are computed on the device. The loss function gets a number or two for each token,
in VeRL's jagged form, on the host.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from verl.utils import tensordict_utils
from verl.utils.model import extract_multi_modal_inputs
from verl.workers.engine import EngineRegistry, FSDPEngineWithLMHead

from systolic.integrations._serving import upload

# The attention kernel works in blocks of this many tokens.
_LENGTH_STEP = 128
_LOWEST_TEMPERATURE = 1e-8


@EngineRegistry.register("language_model", "fsdp2", "tpu")
class Engine(FSDPEngineWithLMHead):
    def _build_module(self) -> torch.nn.Module:
        if "attn_implementation" not in self.model_config.override_config:
            # VeRL's default is FlashAttention. Without one, Transformers takes SDPA for the models that have it.
            self.model_config.hf_config._attn_implementation = None
        module: torch.nn.Module = super()._build_module()
        return module

    def forward_step(
        self, micro_batch: Any, loss_function: Callable[..., Any] | None, forward_only: bool
    ) -> tuple[torch.Tensor, dict[str, Any]]:
        if extract_multi_modal_inputs(micro_batch.get("multi_modal_inputs", [])):
            raise ValueError('On "tpu", VeRL trains on text alone. Remove the images, videos and audio from the data')
        sequences = micro_batch["input_ids"]
        offsets = sequences.offsets()
        lengths = offsets.diff()
        is_token = torch.arange(self._padded_length(int(lengths.max()))) < lengths[:, None]
        tokens = torch.zeros(is_token.shape, dtype=torch.int64).masked_scatter(is_token, sequences.values().long())
        outputs = {
            name: torch.nested.nested_tensor_from_jagged(scores.cpu()[is_token], offsets)
            for name, scores in self._score(tokens, micro_batch).items()
        }
        loss, metrics = torch.ones(()), {}
        if loss_function is not None:
            loss, metrics = loss_function(
                model_output=outputs, data=micro_batch, dp_group=self.get_data_parallel_group()
            )
        detached = {name: scores.detach() for name, scores in outputs.items()}
        return loss, {"model_output": detached, "loss": loss.item(), "metrics": metrics}

    def _padded_length(self, longest: int) -> int:
        """There are at most four to each doubling. A table of learned positions may end before one."""
        step = max(_LENGTH_STEP, 1 << max((longest - 1).bit_length() - 3, 0))
        limit = getattr(self.model_config.hf_config, "max_position_embeddings", None) or math.inf
        return int(max(longest, min(math.ceil(longest / step) * step, limit)))

    def _score(self, tokens: torch.Tensor, micro_batch: Any) -> dict[str, torch.Tensor]:
        """For each position, of the distribution of the token that follows."""
        with torch.autocast("tpu", self._autocast_dtype, enabled=self._autocast_dtype != torch.float32):
            logits = self.module(input_ids=upload(tokens), use_cache=False).logits
        temperature = torch.as_tensor(micro_batch["temperature"], dtype=torch.float32).clamp(min=_LOWEST_TEMPERATURE)
        log_probs = (logits.float() / upload(temperature.reshape(-1, 1, 1))).log_softmax(2)
        scores = {"log_probs": log_probs.gather(2, upload(tokens.roll(-1, 1)[..., None])).squeeze(2)}
        if tensordict_utils.get_non_tensor_data(micro_batch, "calculate_entropy", False):
            scores["entropy"] = -(log_probs.exp() * log_probs).sum(2)
        if tensordict_utils.get_non_tensor_data(micro_batch, "calculate_sum_pi_squared", False):
            scores["sum_pi_squared"] = (2 * log_probs).exp().sum(2)
        return scores
