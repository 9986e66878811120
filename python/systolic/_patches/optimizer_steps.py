"""What the device does around each step of a `torch.optim` optimizer."""

import weakref
from typing import Any, NamedTuple

import torch
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from systolic import _C


class _FirstStep(NamedTuple):
    """The parameters that a step found without state. `load_state_dict` replaces `state`, and so is never undone."""

    state: dict[torch.Tensor, Any]
    parameters: list[torch.Tensor]
    earlier_failures: int


_unfinished: weakref.WeakKeyDictionary[Optimizer, _FirstStep] = weakref.WeakKeyDictionary()
_stepped: weakref.WeakSet[Optimizer] = weakref.WeakSet()


def add_hooks(_module: Any) -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


def _before_step(optimizer: Optimizer, *_: object) -> None:
    if torch.compiler.is_compiling():
        return
    if _C.is_capturing():
        _check_capturable(optimizer)
    _discard_failed_state(optimizer)
    # A wrapper of another optimizer may not have initialized its own base.
    if not hasattr(optimizer, "_optimizer_state_dict_pre_hooks"):
        return
    _note_fresh_parameters(optimizer)
    _C.begin_optimizer_step(optimizer not in _stepped)
    _stepped.add(optimizer)


def _note_fresh_parameters(optimizer: Optimizer) -> None:
    state, groups = optimizer.state, optimizer.param_groups
    if len(state) == sum(len(group["params"]) for group in groups):
        return
    fresh = [p for group in groups for p in group["params"] if p not in state and p.device.type == "tpu"]
    if fresh:
        _unfinished[optimizer] = _FirstStep(state, fresh, _C.failure_count())
        # No hook runs when a step raises, so the state is also looked at before it is saved.
        if _discard_failed_state not in optimizer._optimizer_state_dict_pre_hooks.values():
            optimizer.register_state_dict_pre_hook(_discard_failed_state)


def _check_capturable(optimizer: Optimizer) -> None:
    """PyTorch makes this check for CUDA alone. Without it, every replay would take itself for the same step."""
    if any(not group.get("capturable", True) and not group.get("fused") for group in optimizer.param_groups):
        raise RuntimeError(
            f"{type(optimizer).__name__} counts its steps on the host, which a replay would not do; "
            "make it with capturable=True to capture its step"
        )


def _refuse_new_state(optimizer: Optimizer) -> None:
    first = _unfinished.pop(optimizer)
    for parameter in first.parameters:
        first.state.pop(parameter, None)
    raise RuntimeError(
        f"{type(optimizer).__name__} has made its state within a capture, so each replay would start it anew; "
        "take one step before the capture"
    )


def _after_step(optimizer: Optimizer, *_: object) -> None:
    if torch.compiler.is_compiling():
        return
    first = _unfinished.get(optimizer)
    try:
        # Left pending, the update would join the next forward pass, and the first steps would each be a new program.
        _C.end_optimizer_step()
        if first and any(first.state.get(p) for p in first.parameters):
            if _C.is_capturing():
                _refuse_new_state(optimizer)
            _C.await_launches()
    except RuntimeError:
        _discard_failed_state(optimizer)
        raise
    _unfinished.pop(optimizer, None)


def _discard_failed_state(optimizer: Optimizer) -> None:
    """State that a failed step was making has no earlier value to go back to, so the next step makes it anew.

    After an error that is not the device's, such as a wrong shape, the state stays, as it does on the CPU.
    """
    first = _unfinished.pop(optimizer, None)
    if first and _C.failure_count() > first.earlier_failures:
        for parameter in first.parameters:
            first.state.pop(parameter, None)
