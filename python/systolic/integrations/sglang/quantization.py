"""Quantized weights in SGLang. Its own methods for them end in a GPU's kernels, so its model is built without one."""

import functools
import logging
from collections.abc import Callable
from typing import Any

from systolic.integrations import _quantized_loading
from systolic.integrations._quantized_formats import scheme_of


def check(model_config: Any) -> None:
    """In place of SGLang's own check, which goes by its kernels. Without CUDA it knows no GPTQ."""
    scheme_of(model_config.quantization, model_config.hf_config)


def choose_no_method(model_config: Any, load_config: Any) -> None:
    """In place of SGLang's choice of a QuantizationConfig."""


def initialize_model(
    initialize: Callable[..., Any], model_config: Any, load_config: Any, *rest: object, **keywords: object
) -> Any:
    from sglang.srt.layers.linear import ColumnParallelLinear, RowParallelLinear
    from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
    from sglang.srt.layers.radix_attention import RadixAttention

    scheme = scheme_of(model_config.quantization, model_config.hf_config)
    if scheme:
        _quantized_loading.check_load_format(getattr(load_config.load_format, "value", load_config.load_format))
    server = _quantized_loading.Server(
        layers=(ColumnParallelLinear, RowParallelLinear, FusedMoE),
        attention_layers=(RadixAttention,),
        set_cache_scales=_set_cache_scales,
        logger=logging.getLogger(__name__),
    )
    construct = functools.partial(initialize, model_config, load_config, *rest, **keywords)
    model = _quantized_loading.build(construct, scheme, server, model_config.dtype)
    if scheme:
        # SGLang gives this as its answer to every kind of update, before it changes anything.
        model._derived_weight_cache_error = _quantized_loading.NO_UPDATES
    return model


def _set_cache_scales(layer: Any, key_scale: float, value_scale: float) -> None:
    layer.k_scale, layer.v_scale = key_scale, value_scale
