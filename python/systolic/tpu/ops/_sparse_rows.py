"""The SparseCores' ops on the rows of a sparse matrix. See docs/sparse-core.md."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from systolic.tpu.ops._sparse_partitions import PAD_ID


def sparse_iota(row_pointers: Tensor, max_non_zeroes: int, max_non_zeroes_per_row: int) -> Tensor:
    """Numbers the entries of all the rows from 0, each in its place. The gaps hold 2^31 - 1.

    That is what TorchTPU's tests expect of a chip, although its docs describe a count that restarts in each row.
    """
    result: Tensor = torch.ops.tpu._sparse_iota(row_pointers, max_non_zeroes, max_non_zeroes_per_row)
    return result


def sparse_gather(row_pointers: Tensor, indices: Tensor, operand: Tensor, max_non_zeroes_per_row: int) -> Tensor:
    """The row of `operand` for each entry of `indices`. The gaps between the rows are left out, and zeros follow.

    It is differentiable. The SparseCores run it only in float32 and bfloat16.
    """
    result: Tensor = torch.ops.tpu._sparse_gather(row_pointers, indices, operand, max_non_zeroes_per_row)
    return result


def sparse_gather_backward(grad_output: Tensor, indices: Tensor, grad_operand: Tensor) -> Tensor:
    """`grad_operand`, with row i of `grad_output` added to its row `indices[i]` if it has that row."""
    result: Tensor = torch.ops.tpu._sparse_gather_backward(grad_output, indices, grad_operand)
    return result


def sparse_map_row(
    csr_tensors: Sequence[Tensor],
    csr_lengths: Sequence[int],
    dense_args: Sequence[Tensor],
    body_mlir: str,
    dummy_outputs: Sequence[Tensor],
    max_non_zeroes_per_row: int,
    pad_value: int = PAD_ID,
    max_pad_per_row: int = 8,
    wait_threshold: float = 0.5,
    result_row_pointer_op_index: int = 0,
) -> list[Tensor]:
    """Calls a StableHLO module for each row of some sparse matrices. It needs JAX, and has no gradient.

    `csr_lengths` divides `csr_tensors` into matrices, each of which is its row pointers and then its entries.

    The body is a module's text, such as `jax.jit(f, keep_unused=True).lower(...).as_text()`. It takes the row's number;
    then for each matrix the row's count of entries and its slice of each tensor, padded to `max_non_zeroes_per_row`;
    and then the dense arguments. It returns such slices. What a chip shows it past the count is unknown, so mask that.

    The result is the row pointers and then the body's results, whose gaps hold `pad_value` in int32 and otherwise zero.
    `max_pad_per_row` must be 8.
    """
    if not len(csr_tensors):
        raise ValueError("csr_tensors must hold at least one matrix")
    matrices, dense = ([each.detach() for each in tensors] for tensors in (csr_tensors, dense_args))
    dummies = [matrices[0].new_empty(each.shape, dtype=each.dtype) for each in dummy_outputs]
    settings = (max_non_zeroes_per_row, pad_value, max_pad_per_row, wait_threshold, result_row_pointer_op_index)
    return list(torch.ops.tpu._sparse_map_row(matrices, list(csr_lengths), dense, body_mlir, dummies, *settings))


def _map_row(matrices: list[Tensor], lengths: list[int], dense: list[Tensor], body: str, *rest: Any) -> Any:
    from systolic.tpu.ops import _row_body

    dummies, *settings = rest
    name = _row_body.define(body, matrices, lengths, dense, dummies, longest=settings[0], shaping=settings[-1])
    return torch.ops.tpu._map_rows([*matrices, *dense], lengths, name, *settings)


def _save_gather(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.shape, ctx.longest = inputs[2].shape, inputs[3]


def _gather_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    row_pointers, indices = ctx.saved_tensors
    # The indices have gaps between their rows, and the gradient has none.
    places = sparse_iota(row_pointers, indices.shape[0], ctx.longest)
    is_gap = places == PAD_ID
    spread = grad.index_select(0, places.masked_fill(is_gap, 0))
    return None, None, sparse_gather_backward(spread, indices.masked_fill(is_gap, -1), grad.new_zeros(ctx.shape)), None


def _save_indices(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])


def _scatter_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (indices,) = ctx.saved_tensors
    is_skipped = (indices < 0) | (indices >= grad.shape[0])
    return grad.index_select(0, indices.masked_fill(is_skipped, 0)).masked_fill(is_skipped[:, None], 0), None, grad


torch.library.define(
    "tpu::_sparse_map_row",
    "(Tensor[] csr_tensors, int[] csr_lengths, Tensor[] dense_args, str body_mlir, Tensor[] dummy_outputs, "
    "int max_non_zeroes_per_row, int pad_value, int max_pad_per_row, float wait_threshold, "
    "int result_row_pointer_op_index) -> Tensor[]",
    tags=(torch.Tag.pt2_compliant_tag,),
)
torch.library.impl("tpu::_sparse_map_row", "PrivateUse1", _map_row)
torch.library.register_fake("tpu::_sparse_map_row", lambda *args: [each.new_empty(each.shape) for each in args[4]])
torch.library.register_fake("tpu::_sparse_iota", lambda pointers, length, _longest: pointers.new_empty(length))
torch.library.register_fake("tpu::_sparse_gather", lambda _, ids, x, _longest: x.new_empty(ids.shape[0], x.shape[-1]))
torch.library.register_fake("tpu::_sparse_gather_backward", lambda _grad, _ids, total: total.new_empty(total.shape))
torch.library.register_autograd("tpu::_sparse_gather", _gather_backward, setup_context=_save_gather)
torch.library.register_autograd("tpu::_sparse_gather_backward", _scatter_backward, setup_context=_save_indices)
