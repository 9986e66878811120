"""Matrices that stay in device memory as codes of 8 or 4 bits."""

import torch
from torch import Tensor


def dequantize_matrix(
    codes: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    groups: Tensor | None = None,
    *,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    """The [k, n] matrix `(codes - zero_points[groups]) * scales[groups]`, computed in float32. It has no gradient.

    `codes` is [k, n] of int8 or float8, or [k / 2, n] of uint8 as `pack_int4` makes it. `scales` and `zero_points` are
    [groups, n]. `groups` is int32, and gives each row's group; without it the groups are equal runs of rows.
    """
    _refuse_gradients(scales)
    result: Tensor = torch.ops.tpu._dequantize_matrix(codes, scales, zero_points, groups, dtype)
    return result


def quantized_matmul(
    x: Tensor, codes: Tensor, scales: Tensor, zero_points: Tensor | None = None, groups: Tensor | None = None
) -> Tensor:
    """`x @ dequantize_matrix(...)` in x's dtype, which unpacks a tile of columns at a time. It has no gradient."""
    _refuse_gradients(x, scales)
    rows = x.reshape(x.shape[:-1].numel(), x.shape[-1])
    result: Tensor = torch.ops.tpu._quantized_matmul(rows, codes, scales, zero_points, groups)
    return result.view(*x.shape[:-1], result.shape[1])


def pack_int4(codes: Tensor) -> Tensor:
    """From [..., k, n] integers of -8 to 7, on any device, to [..., k / 2, n] of uint8.

    Row i, plus 8, is in the low bits, and row i + k / 2 in the high ones.
    """
    if codes.shape[-2] % 2:
        raise ValueError(f"pack_int4 needs an even number of rows, but got {codes.shape[-2]}; keep the codes as int8")
    low, high = (codes + 8).to(torch.uint8).chunk(2, -2)
    return low | high << 4


def _refuse_gradients(*operands: Tensor) -> None:
    if torch.is_grad_enabled() and any(each.requires_grad for each in operands):
        raise RuntimeError("ops on a quantized matrix have no gradient; call them under torch.no_grad()")


@torch.library.register_fake("tpu::_dequantize_matrix")  # type: ignore[untyped-decorator]
def _matrix_shape(codes: Tensor, _scales: Tensor, _zero_points: object, _groups: object, dtype: torch.dtype) -> Tensor:
    return codes.new_empty(codes.shape[0] * (2 if codes.dtype == torch.uint8 else 1), codes.shape[1], dtype=dtype)


torch.library.register_fake("tpu::_quantized_matmul", lambda x, codes, *_: x.new_empty(x.shape[0], codes.shape[1]))
