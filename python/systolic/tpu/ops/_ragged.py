"""Products of groups of rows, and the padding of jagged tensors."""

from typing import Any

import torch
import torch.nn.functional as F


def ragged_dot(
    lhs: torch.Tensor, rhs: torch.Tensor, group_sizes: torch.Tensor, *, out: torch.Tensor | None = None
) -> torch.Tensor:
    """Multiplies consecutive groups of the rows of [m, k] by their own matrices in [g, k, n]. Later rows give zeros."""
    result: torch.Tensor = torch.ops.tpu._ragged_dot(lhs, rhs, group_sizes)
    if out is None:
        return result
    if result.requires_grad:
        raise RuntimeError("ragged_dot: out= has no gradient, but one of the arguments needs one")
    return torch.mul(result, 1, out=out)


def ragged_dot_weight_grad(lhs: torch.Tensor, grad_output: torch.Tensor, group_sizes: torch.Tensor) -> torch.Tensor:
    """The gradient of `ragged_dot`'s `rhs`, from [m, k] and [m, n]."""
    result: torch.Tensor = torch.ops.tpu._ragged_dot_weight_grad(lhs, grad_output, group_sizes)
    return result


@torch.library.register_fake("tpu::_ragged_dot")  # type: ignore[untyped-decorator]
def _dot_shape(lhs: torch.Tensor, rhs: torch.Tensor, _sizes: torch.Tensor) -> torch.Tensor:
    return lhs.new_empty(lhs.shape[0], rhs.shape[-1], dtype=torch.promote_types(lhs.dtype, rhs.dtype))


@torch.library.register_fake("tpu::_ragged_dot_weight_grad")  # type: ignore[untyped-decorator]
def _weight_shape(lhs: torch.Tensor, grad: torch.Tensor, sizes: torch.Tensor) -> torch.Tensor:
    return lhs.new_empty(sizes.shape[0], lhs.shape[1], grad.shape[1], dtype=torch.promote_types(lhs.dtype, grad.dtype))


def _save(ctx: Any, inputs: tuple[torch.Tensor, ...], output: torch.Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _dot_backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    (lhs, rhs, sizes), wanted = ctx.saved_tensors, ctx.needs_input_grad
    grad_lhs = ragged_dot(grad, rhs.mT, sizes) if wanted[0] else None
    return grad_lhs, ragged_dot_weight_grad(lhs, grad, sizes) if wanted[1] else None, None


def _weight_backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    (lhs, rows, sizes), wanted = ctx.saved_tensors, ctx.needs_input_grad
    return (
        ragged_dot(rows, grad.mT, sizes) if wanted[0] else None,
        ragged_dot(lhs, grad, sizes) if wanted[1] else None,
        None,
    )


torch.library.register_autograd("tpu::_ragged_dot", _dot_backward, setup_context=_save)
torch.library.register_autograd("tpu::_ragged_dot_weight_grad", _weight_backward, setup_context=_save)


def align_jagged_to_multiple(nt: torch.Tensor, multiple: int = 128, padding_value: float = 0.0) -> torch.Tensor:
    """The same jagged tensor, with its values padded to a multiple of rows, so that fewer lengths are compiled."""
    if not isinstance(multiple, int) or multiple < 1:
        raise ValueError(f"multiple must be a positive int, but got {multiple!r}")
    values, dim = _values_of(nt)
    amounts = [0, 0] * (values.dim() - 1 - dim) + [0, -values.shape[dim] % multiple]
    return _with_values(nt, F.pad(values, amounts, value=padding_value))


def strip_jagged_padding(nt: Any, valid_tokens: int | None = None) -> torch.Tensor:
    """Undoes `align_jagged_to_multiple`. Without `valid_tokens` it reads the last offset from the device."""
    values, dim = _values_of(nt)
    return _with_values(nt, values.narrow(dim, 0, int(nt.offsets()[-1]) if valid_tokens is None else valid_tokens))


def _values_of(nt: Any) -> tuple[torch.Tensor, int]:
    if not (isinstance(nt, torch.Tensor) and nt.layout == torch.jagged):
        raise TypeError("expected a nested tensor with layout=torch.jagged")
    return nt.values(), nt._ragged_idx - 1  # type: ignore[attr-defined]


def _with_values(nt: Any, values: torch.Tensor) -> torch.Tensor:
    return torch.nested.nested_tensor_from_jagged(
        values, nt.offsets(), nt.lengths(), nt._ragged_idx, nt._maybe_min_seqlen, nt._maybe_max_seqlen
    )
