"""Tells Dynamo how to treat our own Python."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch._C._dynamo import eval_frame

_Function = TypeVar("_Function", bound=Callable[..., Any])


def hide_from_dynamo(function: _Function) -> _Function:
    """For a function that native code calls. Between two graphs, Dynamo would try to compile it and all it calls."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function


def assume_constant_result(function: _Function) -> _Function:
    """What `torch.compiler.assume_constant_result` does, without its import of Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def is_tracing_whole_graph() -> bool:
    """Whether Dynamo is tracing the caller, and may not break its graph."""
    return torch.compiler.is_dynamo_compiling() and _forbids_breaks()


@assume_constant_result
def _forbids_breaks() -> bool:
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return bool(InstructionTranslator.current_tx().one_graph)
