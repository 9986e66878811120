"""FSDP2: its copy into an all-gather's input, and its steps in an offline trace."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch


def adapt_collectives(module: ModuleType) -> None:
    """FSDP registers a kernel of its own for the device, so ours takes the key above it. The op has no gradient."""
    module.lib.impl("all_gather_copy_in", _copy_in, "AutogradPrivateUse1")


def _copy_in(inputs: list[torch.Tensor], output: torch.Tensor, *_: object) -> tuple[torch.Tensor, torch.Tensor]:
    with torch.no_grad():
        return torch.cat([each.to(output.device) for each in inputs]).to(output.dtype), output


def stay_eager(module: ModuleType) -> None:
    module.FSDPState._lazy_init = _not_compiling(module.FSDPState._lazy_init)
    module.FSDPParamGroup.wait_for_unshard = _not_compiling(module.FSDPParamGroup.wait_for_unshard)


def _not_compiling(method: Callable[[Any], None]) -> Callable[[Any], None]:
    @functools.wraps(method)
    def call(self: Any) -> None:
        flag, torch.compiler._is_compiling_flag = torch.compiler._is_compiling_flag, False
        try:
            method(self)
        finally:
            torch.compiler._is_compiling_flag = flag

    return call
