"""vLLM's mixtures of experts. Importing this puts it in place of vLLM's kernels.

vLLM still loads and divides the experts, runs the shared ones, and sums over the ranks.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.fused_moe.runner import moe_runner
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod

from systolic.integrations import _experts
from systolic.integrations._steps import stand_in_for
from systolic.integrations.vllm import limits

_TOP_K_ROUTERS = ("FusedTopKRouter", "FusedTopKBiasRouter", "GroupedTopKRouter")


def _activation_of(layer: Any) -> Callable[[Tensor], Tensor]:
    name, alpha, limit = layer.activation.value, layer.swiglu_alpha, layer.swiglu_limit
    if name == "swigluoai" and layer.swiglu_beta is None:
        return functools.partial(_experts.clamped_swiglu, alpha=alpha or 1.702, limit=limit or 7.0)
    if name not in _experts.ACTIVATIONS or alpha or limit or layer.swiglu_beta:
        raise limits.refusal(f"experts with this form of the activation {name}")
    return _experts.ACTIVATIONS[name]


@UnquantizedFusedMoEMethod.register_oot
class ExpertsMethod(UnquantizedFusedMoEMethod):
    is_monolithic = False

    def create_weights(self, layer: Any, *arguments: object, **keywords: object) -> None:
        if layer.apply_router_weight_on_input:
            raise limits.refusal("experts whose inputs are weighted")
        if layer.global_num_experts % self.moe.ep_size:
            # The ranks' programs would differ.
            raise limits.refusal("experts that the ranks cannot share evenly", "leave out --enable-expert-parallel")
        self._activation = _activation_of(layer)
        super().create_weights(layer, *arguments, **keywords)
        _experts.in_product_order(layer.w13_weight)
        _experts.in_product_order(layer.w2_weight)

    def process_weights_after_loading(self, layer: Any) -> None:
        """They are used as they were loaded."""

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        """Only vLLM's kernels read it. It would also keep the placeholders of the first recording."""

    def apply(self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **_shared_experts: object) -> Tensor:
        biases = (layer.w13_bias, layer.w2_bias) if self.moe.has_bias else ()
        experts = _experts.Experts(layer.w13_weight, layer.w2_weight, self._activation, *biases)
        chosen = topk_ids if layer.expert_map is None else layer.expert_map[topk_ids]
        return experts.mix(x, topk_weights, chosen, get_forward_context().attn_metadata.token_count)


def _route(
    router: Any, _hidden: Tensor, logits: Tensor, *_unused: object, **_keywords: object
) -> tuple[Tensor, Tensor]:
    weights, chosen = _experts.route(
        logits,
        router.top_k,
        scoring=router.scoring_func,
        renormalize=router.renormalize,
        bias=stand_in_for(getattr(router, "e_score_correction_bias", None)),
        groups=(router.num_expert_group, router.topk_group) if hasattr(router, "topk_group") else None,
    )
    return weights * getattr(router, "routed_scaling_factor", 1.0), chosen


@moe_runner.MoERunner.register_oot
class ExpertsRunner(moe_runner.MoERunner):
    def __init__(self, *arguments: object, **keywords: object) -> None:
        super().__init__(*arguments, **keywords)
        router, kind = self.router, type(self.router).__name__
        if kind == "CustomRoutingRouter":
            # That is the model's own code.
            return
        is_hashed = self.moe_config.has_hash_routing
        if (
            kind not in _TOP_K_ROUTERS
            or router.scoring_func not in _experts.SCORINGS
            or is_hashed
            or router.bias_vl is not None
        ):
            raise limits.refusal(f"the way in which this model's {kind} chooses experts")
        router._compute_routing = functools.partial(_route, router)

    def _select_forward(self) -> Any:
        """The function itself, without the custom op that hides it from torch.compile."""
        return moe_runner._moe_forward if self._shared_experts is None else moe_runner._moe_forward_shared
