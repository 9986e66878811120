"""Gives the device kernels for recurrent layers and packed sequences, which PyTorch composes one step at a time."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from systolic._base.dynamo import hide_from_dynamo

aten = torch.ops.aten
_library = torch.library.Library("aten", "IMPL")
# Inference mode skips autograd's key, so the composite ops have their kernels under the device's key too.
_for_inference: list[torch.library.Library] = []
_COMPOSITES = (
    *(op.input for op in (aten.lstm, aten.gru, aten.rnn_tanh, aten.rnn_relu)),
    *(op.data for op in (aten.lstm, aten.gru, aten.rnn_tanh, aten.rnn_relu)),
    aten._pack_padded_sequence_backward.default,
    aten._pad_packed_sequence.default,
)


def register_kernels(_module: Any) -> None:
    _register_composites(_library, "AutogradPrivateUse1")
    _register_for_inference()
    pack = aten._pack_padded_sequence.default
    _library.impl(pack, functools.partial(_serve, pack, torch.DispatchKey.CompositeExplicitAutograd), "PrivateUse1")


def _register_composites(library: torch.library.Library, key: str) -> None:
    for op in _COMPOSITES:
        library.impl(op, functools.partial(_serve, op, torch.DispatchKey.CompositeImplicitAutograd), key)


def _register_for_inference() -> None:
    _for_inference.append(torch.library.Library("aten", "IMPL"))
    _register_composites(_for_inference[0], "PrivateUse1")


@hide_from_dynamo
def _serve(op: Any, own_key: torch.DispatchKey, *args: Any) -> Any:
    """A call that the device's ops cannot serve, or that is wrong, gets the result or the error of PyTorch's kernel."""
    # A program without such layers should not wait for this import.
    from systolic.tpu.ops import _sequence_kernels

    result = _sequence_kernels.run(op, *args)
    if result is not NotImplemented:
        return result
    # The tracer has a form of its own for some of them, which takes symbolic sizes.
    if own_key in op.py_kernels and torch._C._dispatch_tls_is_dispatch_key_included(torch.DispatchKey.PythonDispatcher):
        return op.py_kernels[own_key](*args)
    return op._op_dk(own_key, *args)


def compose_cells_for_tangents(forward_ad: Any) -> None:
    """The formulas return no workspace, which only the fused cells' own gradients read."""

    def serve(op: Any, formula: Any, *args: Any) -> Any:
        if forward_ad._current_level < 0:
            return op._op_dk(torch.DispatchKey.Autograd, *args)
        return *formula(*args), args[2].new_empty(0)

    hide_from_dynamo(serve)
    for op, formula in ((aten._thnn_fused_lstm_cell, _lstm_cell), (aten._thnn_fused_gru_cell, _gru_cell)):
        _library.impl(op.default, functools.partial(serve, op.default, formula), "AutogradPrivateUse1")


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


def _lstm_cell(
    x: Tensor, hidden: Tensor, cx: Tensor, x_bias: Tensor | None = None, hidden_bias: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    entry, forget, cell, output = (_biased(x, x_bias) + _biased(hidden, hidden_bias)).chunk(4, 1)
    cy = forget.sigmoid() * cx + entry.sigmoid() * cell.tanh()
    return output.sigmoid() * cy.tanh(), cy


def _gru_cell(
    x: Tensor, hidden: Tensor, hx: Tensor, x_bias: Tensor | None = None, hidden_bias: Tensor | None = None
) -> tuple[Tensor]:
    x_reset, x_update, x_fresh = _biased(x, x_bias).chunk(3, 1)
    reset, update, recalled = _biased(hidden, hidden_bias).chunk(3, 1)
    fresh = (x_fresh + (x_reset + reset).sigmoid() * recalled).tanh()
    return (fresh + (x_update + update).sigmoid() * (hx - fresh),)


def keep_decompositions(exported_program: Any) -> None:
    """`run_decompositions` leaves an op whole if the device has a kernel for it, so ours are withdrawn meanwhile."""
    original = exported_program._override_composite_implicit_decomp

    @contextlib.contextmanager
    def without_our_kernels(*args: Any, **kwargs: Any) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if _for_inference:
                _for_inference.pop()._destroy()
                stack.callback(_register_for_inference)
            stack.enter_context(original(*args, **kwargs))
            yield

    exported_program._override_composite_implicit_decomp = without_our_kernels
