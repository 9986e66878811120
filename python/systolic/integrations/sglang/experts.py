"""SGLang's mixtures of experts, through hooks in place of its kernels.

SGLang still loads and divides the experts, runs the shared ones, and sums over the ranks.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.token_dispatcher.standard import StandardCombineInput
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.model_executor.forward_context import get_attn_backend
from sglang.srt.runtime_context import get_parallel
from torch import Tensor

from systolic.integrations import _experts
from systolic.integrations._steps import stand_in_for
from systolic.integrations.sglang import limits

# On CUDA the kernel multiplies by routed_scaling_factor. Elsewhere these blocks do so themselves. Of any other it is
# not known whether it expects the kernel to.
_BLOCKS_THAT_SCALE = ("DeepseekV2MoE", "Glm4MoeSparseMoeBlock")


def _activation_of(config: Any) -> Callable[[Tensor], Tensor]:
    name, alpha, limit = config.activation, config.gemm1_alpha, config.gemm1_clamp_limit
    if config.is_gated and not (config.gemm1_beta or config.swiglu_limit):
        if name == "silu" and alpha and limit and config.gate_up_interleaved:
            return functools.partial(_experts.clamped_swiglu, alpha=alpha, limit=limit)
        if name in _experts.ACTIVATIONS and not (alpha or limit):
            return _experts.ACTIVATIONS[name]
    raise limits.refusal(f"experts with this form of the activation {name}")


def check_count(_layer: object, num_experts: int, *_arguments: object, **_keywords: object) -> None:
    """SGLang has a bare assertion."""
    if num_experts % get_parallel().moe_ep_size:
        raise limits.refusal(
            "experts that the ranks cannot share evenly", f"give an --ep-size that divides {num_experts}"
        )


def prepare(_result: None, _method: object, layer: Any, **_sizes: object) -> None:
    """For a layer whose weights have just been created."""
    config = layer.moe_runner_config
    if config.apply_router_weight_on_input or config.no_combine or config.num_fused_shared_experts:
        raise limits.refusal("experts whose inputs are weighted, or whose outputs the model itself combines")
    _activation_of(config)
    _experts.in_product_order(layer.w13_weight)
    _experts.in_product_order(layer.w2_weight)


def keep_as_loaded(_method: object, layer: object) -> None:
    """SGLang would rearrange the weights for its kernels."""


def adopt(model: torch.nn.Module) -> None:
    """For a model that has been loaded."""
    for block in model.modules():
        for layer in block.children():
            if not isinstance(layer, FusedMoE):
                continue
            is_scaled = layer.moe_runner_config.routed_scaling_factor not in (None, 1)
            if is_scaled and type(block).__name__ not in _BLOCKS_THAT_SCALE:
                raise limits.refusal(f"a routed_scaling_factor in {type(block).__name__}")
            # It would make a table within the first recording, and keep that placeholder.
            layer.dispatcher.skip_local_expert_mapping = True


def route(top_k: Any, hidden_states: Tensor, router_logits: Tensor, **options: object) -> Any:
    config = top_k.topk_config
    # SGLang's grouped choice with a bias goes by sigmoids, whatever the model says.
    scoring = "sigmoid" if config.use_grouped_topk and config.correction_bias is not None else config.scoring_func
    if scoring not in _experts.SCORINGS or options.get("dynamic_expert_bias") is not None:
        raise limits.refusal("the way in which this model chooses experts")
    if config.custom_routing_function is not None:
        weights, chosen = config.custom_routing_function(
            hidden_states=hidden_states, gating_output=router_logits, topk=config.top_k, renormalize=config.renormalize
        )
    else:
        weights, chosen = _experts.route(
            router_logits,
            config.top_k,
            scoring=scoring,
            renormalize=config.renormalize,
            bias=stand_in_for(config.correction_bias),
            groups=(config.num_expert_group, config.topk_group) if config.use_grouped_topk else None,
        )
    if config.apply_routed_scaling_factor_on_output:
        weights = weights * (config.routed_scaling_factor or 1)
    return StandardTopKOutput(weights, chosen, router_logits)


def mix(_method: object, layer: Any, dispatch_output: Any) -> Any:
    weights, chosen, _ = dispatch_output.topk_output
    chosen = chosen - layer.moe_ep_rank * layer.num_local_experts
    chosen = chosen.where((chosen >= 0) & (chosen < layer.num_local_experts), _experts.NO_EXPERT)
    biases = (layer.w13_weight_bias, layer.w2_weight_bias) if layer.with_bias else ()
    experts = _experts.Experts(layer.w13_weight, layer.w2_weight, _activation_of(layer.moe_runner_config), *biases)
    token_count = get_attn_backend().forward_metadata.token_count
    return StandardCombineInput(experts.mix(dispatch_output.hidden_states, weights, chosen, token_count))


def add_gated(hidden: Tensor, gate: Tensor, shared: Tensor, routed: Tensor) -> None:
    """For a shared expert that has a gate, as in Qwen2-MoE. SGLang's own is a Triton kernel."""
    routed += (hidden.float() @ gate.float()).sigmoid()[:, None] * shared
