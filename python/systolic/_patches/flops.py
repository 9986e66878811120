"""Formulas for `FlopCounterMode`, which cannot see the products within the device's fused ops."""

import math
from typing import Any

import torch

aten = torch.ops.aten


def count_recurrent_layers(flop_counter: Any) -> None:
    """Each matrix multiplies every step of every sequence once, and once or twice more for the gradients."""

    def flops(x: torch.Size, matrices: list[torch.Size]) -> int:
        return 2 * math.prod(x[:-1]) * sum(math.prod(each) for each in matrices if len(each) == 2)

    def forward(x: torch.Size, _lengths: object, weights: list[torch.Size], *_: object, **_results: object) -> int:
        return flops(x, weights)

    def backward(x: torch.Size, _lengths: object, weights: list[torch.Size], *rest: Any, **_results: object) -> int:
        wants_input, *wanted = rest[-1]
        for_weights = [each for each, is_wanted in zip(weights, wanted, strict=False) if is_wanted]
        return flops(x, weights if wants_input else weights[1:]) + flops(x, for_weights)

    flop_counter.register_flop_formula(torch.ops.tpu._recurrent_layer)(forward)
    flop_counter.register_flop_formula(torch.ops.tpu._recurrent_layer_backward)(backward)


def count_attention(flop_counter: Any) -> None:
    """As PyTorch counts CUDA's kernels: masks save nothing, and the backward pass computes the scores again.

    PyTorch's own formulas refuse grouped heads in torch 2.11.
    """

    def flops(query: torch.Size, key: torch.Size, width: int) -> int:
        return 2 * math.prod(query[:-1]) * key[-2] * width

    def forward(query: torch.Size, key: torch.Size, value: torch.Size, *_: object, **_others: object) -> int:
        return flops(query, key, query[-1] + value[-1])

    def backward(
        _grad: object, query: torch.Size, key: torch.Size, value: torch.Size, *_: object, **_others: object
    ) -> int:
        return flops(query, key, 3 * query[-1] + 2 * value[-1])

    flop_counter.register_flop_formula(aten._scaled_dot_product_fused_attention_overrideable)(forward)
    flop_counter.register_flop_formula(aten._scaled_dot_product_fused_attention_overrideable_backward)(backward)
