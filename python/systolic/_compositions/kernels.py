"""Registers Python functions as the kernels of ATen ops."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import torch

from systolic._base.dynamo import hide_from_dynamo

DENSE, COO, COMPRESSED, NESTED = "PrivateUse1", "SparsePrivateUse1", "SparseCsrPrivateUse1", "NestedTensorPrivateUse1"

_Function = TypeVar("_Function", bound=Callable[..., Any])
_library = torch.library.Library("aten", "IMPL")
_fallbacks = torch.library.Library("_", "IMPL")


@hide_from_dynamo
def _run(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with torch._C.DisableTorchFunction():
        return function(*args, **kwargs)


def register(name: str, function: Callable[..., Any], *keys: str) -> None:
    """The function must repeat the schema's defaults, since PyTorch leaves out arguments that equal them."""
    for key in keys:
        _library.impl(name, functools.partial(_run, function), key)


def kernel(names: str, *keys: str) -> Callable[[_Function], _Function]:
    """`register` as a decorator, for names with spaces between them."""

    def decorate(function: _Function) -> _Function:
        for name in names.split():
            register(name, function, *keys)
        return function

    return decorate


def share(names: str, key: str) -> None:
    """Takes the functions that PyTorch has for the CPU and CUDA alike.

    List only those that never read an element: they rearrange a tensor's members, and hand all arithmetic back to the
    dispatcher, which sends it to the device. An op that this version of PyTorch lacks for the layout is left out.
    """
    source = key.replace("PrivateUse1", "CPU")
    for name in names.split():
        packet, _, overload = name.partition(".")
        op = getattr(getattr(torch.ops.aten, packet, None), overload or "default", None)
        if op and torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", source):
            register(name, functools.partial(op._op_dk, torch._C._dispatch_key_parse(source)), key)


def refuse_others(key: str, refuse: Callable[[str], NoReturn]) -> None:
    """Without this, an op that has no kernel would raise a list of every backend that has one."""
    _fallbacks.fallback(functools.partial(_run, lambda op, *_args, **_kwargs: refuse(op.name())), key)
