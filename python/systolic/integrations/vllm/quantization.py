"""Quantized weights in vLLM. Its own methods for them all end in a GPU's kernels, so its model is built without one."""

import functools
from typing import Any

import torch

from systolic.integrations import _quantized_loading
from systolic.integrations._quantized_formats import Scheme, refusal, scheme_of


def scheme_for(config: Any) -> Scheme | None:
    """Raises for what cannot be served."""
    from vllm.config.quantization import resolve_quantization_config

    model = config.model_config
    if model.quantization_config not in (None, resolve_quantization_config(model.quantization, None)):
        raise refusal("--quantization-config", "give --quantization alone")
    if scheme := scheme_of(model.quantization, model.hf_config):
        _quantized_loading.check_load_format(config.load_config.load_format)
    return scheme


def load_model(config: Any, prefix: str) -> torch.nn.Module:
    """As vLLM's `get_model`."""
    from vllm.logger import init_logger
    from vllm.model_executor.layers.attention import Attention, MLAAttention
    from vllm.model_executor.layers.fused_moe import RoutedExperts
    from vllm.model_executor.layers.linear import ColumnParallelLinear, RowParallelLinear
    from vllm.model_executor.model_loader import get_model_loader

    cache_scales: list[tuple[Any, float, float]] = []
    server = _quantized_loading.Server(
        layers=(ColumnParallelLinear, RowParallelLinear, RoutedExperts),
        attention_layers=(Attention, MLAAttention),
        set_cache_scales=lambda *each: cache_scales.append(each),
        logger=init_logger("vllm.systolic"),
    )
    model_config, loader = config.model_config, get_model_loader(config.load_config)
    scheme, create_model = scheme_for(config), loader.create_model
    loader.create_model = lambda **keywords: _quantized_loading.build(
        functools.partial(create_model, **keywords), scheme, server, model_config.dtype
    )
    if scheme:
        # The filter would drop the codes of another rank's experts, but keep their scales. Neither is read anyway.
        loader._init_ep_weight_filter = lambda *_: None
    # Only for an unquantized model does vLLM check that the checkpoint has every weight.
    name, model_config.quantization = model_config.quantization, None
    try:
        model: torch.nn.Module = loader.load_model(vllm_config=config, model_config=model_config, prefix=prefix)
    finally:
        model_config.quantization = name
    # vLLM's last step has just set these to 1.
    for layer, key_scale, value_scale in cache_scales:
        layer._k_scale.fill_(key_scale)
        layer._v_scale.fill_(value_scale)
    return model
