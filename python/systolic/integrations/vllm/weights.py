"""Loads a model's weights, in the form that its steps read."""

from typing import Any

import torch
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.linear import LinearBase, RowParallelLinear
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from systolic._runtime import startup
from systolic.integrations._serving import upload
from systolic.integrations._steps import add_bias_on_every_rank, unpad_weights
from systolic.integrations.vllm import quantization


def load_model(config: Any, prefix: str = "") -> torch.nn.Module:
    with set_current_vllm_config(config), torch.no_grad():
        model: torch.nn.Module = quantization.load_model(config, prefix)
        _arrange(model)
    for layer in model.modules():
        if isinstance(layer, RowParallelLinear) and layer.tp_size > 1:
            add_bias_on_every_rank(layer, layer.tp_rank)
    return model


def _arrange(model: Any) -> None:
    """Removes their padding. On the host, float32 matrices multiply twice as fast if stored column by column."""
    unpad_weights(model)
    if startup.platform().is_accelerator:
        return
    for layer in model.modules():
        is_plain = isinstance(layer, (LinearBase, ParallelLMHead)) and isinstance(layer.weight, torch.Tensor)
        if is_plain and layer.weight.dtype == torch.float32:
            # A new parameter, as an embedding that is tied to the head must keep its rows.
            layer.weight = torch.nn.Parameter(upload(layer.weight.cpu().T.contiguous()).T, requires_grad=False)
