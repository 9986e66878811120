"""vLLM has no hook by which a platform takes over quantization."""

import functools
from types import ModuleType
from typing import Any


def choose_no_quantization_method(module: ModuleType) -> None:
    """Its methods would refuse float32 and activation order for the sake of their kernels, which our plugin lacks."""
    choose = module.VllmConfig._get_quantization_config

    @functools.wraps(choose)
    def choose_unless_ours(model_config: Any, load_config: Any) -> Any:
        from vllm.platforms import current_platform

        is_ours = type(current_platform).__module__.startswith("systolic.")
        return None if is_ours else choose(model_config, load_config)

    module.VllmConfig._get_quantization_config = staticmethod(choose_unless_ours)
