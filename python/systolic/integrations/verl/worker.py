"""A worker of vLLM whose weights the trainer replaces. Its programs take them as arguments, so none compiles again."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader.reload import layerwise

from systolic import _C
from systolic.integrations._serving import upload
from systolic.integrations.verl import transfer
from systolic.integrations.vllm import limits
from systolic.integrations.vllm.worker import Worker


class RolloutWorker(Worker):
    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        if self.model_config.quantization:
            raise limits.refusal("updates to quantized weights", "give VeRL an unquantized model")
        super().load_model(load_dummy_weights=load_dummy_weights)
        model: Any = self.get_model()
        # VeRL says which tokens to ban only after the warm-up, so they are an argument too.
        allowed = upload(torch.ones(self.model_config.get_vocab_size(), dtype=torch.bool, device="cpu"))
        model.register_buffer("allowed_tokens", allowed, persistent=False)
        compute_logits = model.compute_logits
        model.compute_logits = lambda *arguments: compute_logits(*arguments).where(model.allowed_tokens, -math.inf)

    def monkey_patch_model(self, vocab_size: int, banned_token_ids: Sequence[int] | None = None) -> None:
        """Bans those tokens, and those that the tokenizer does not have. The name is VeRL's."""
        target = self.get_model().get_buffer("allowed_tokens")
        allowed = torch.arange(len(target), device="cpu") < vocab_size
        allowed[list(banned_token_ids or ())] = False
        _C.upload(target, allowed, 0)

    def receive_weights(self, host: str, port: int, size: int, first_rank: int) -> None:
        self._replace_weights(transfer.receive(transfer.Meeting(host, port, size), first_rank + self.rank))

    @torch.no_grad()
    def _replace_weights(self, weights: Iterable[tuple[str, torch.Tensor]]) -> None:
        model: Any = self.get_model()
        for layer in model.modules():
            # Each layer is sliced and fused in host memory, and then uploaded whole, which takes no program.
            layerwise.get_layerwise_info(layer).restore_device = torch.device("cpu")
        for parameter in model.parameters():
            # Or else repeated uploads would look like batches, and be padded.
            _C.mark_parameter(parameter)
        with set_current_vllm_config(self.vllm_config):
            layerwise.initialize_layerwise_reload(model)
            loaded = model.load_weights(weights)
            layerwise.finalize_layerwise_reload(model, self.model_config)
        # Some models do not say what they loaded.
        if loaded is not None and (stale := [name for name, _ in model.named_parameters() if name not in loaded]):
            raise ValueError(
                f"The trainer sent no weights for {', '.join(stale)}. It must train the model that vLLM serves"
            )
