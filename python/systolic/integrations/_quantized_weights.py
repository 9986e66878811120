"""Quantized matrices: on the host, in the one form that every format is read into, and packed on the device."""

import dataclasses
import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from systolic.integrations._serving import upload
from systolic.tpu import ops


@dataclasses.dataclass(frozen=True)
class Matrix:
    """[outputs, inputs], on the host. Each row has its own scales, so it can be cut or joined between any two rows."""

    codes: Tensor  # int8 or float8
    bits: int
    scales: Tensor  # [outputs, groups]
    zero_points: Tensor | None  # likewise, of int8
    groups: Tensor | int  # each column's group, or the length of the runs of columns that are groups

    def __getitem__(self, window: tuple[slice, slice]) -> "Matrix":
        rows, columns = window
        groups: Tensor | int
        if isinstance(self.groups, Tensor):
            kept, groups = torch.arange(self.scales.shape[1]), self.groups[columns]
        else:
            # Where a rank's columns end within a group, all of its groups become shorter, as do the other ranks'.
            groups = math.gcd(self.groups, columns.start, columns.stop)
            kept = torch.arange(columns.start, columns.stop, groups) // self.groups
        zero_points = None if self.zero_points is None else self.zero_points[rows, kept]
        return Matrix(self.codes[window].clone(), self.bits, self.scales[rows, kept], zero_points, groups)

    def dequantized(self) -> Tensor:
        groups = self.groups if isinstance(self.groups, Tensor) else torch.arange(self.codes.shape[1]) // self.groups
        values = self.codes.float() if self.zero_points is None else self.codes.float() - self.zero_points[:, groups]
        return values * self.scales[:, groups].float()

    @property
    def form(self) -> tuple[object, ...]:
        """Matrices of one form can share tensors."""
        return self.codes.dtype, self.bits, self.scales.shape[1], isinstance(self.groups, Tensor)

    def continues(self, other: "Matrix") -> bool:
        """Whether the two can be the rows of one product."""
        return self.form == other.form and bool(torch.as_tensor(self.groups == other.groups).all())


def quantize(weight: Tensor, dtype: torch.dtype, block: tuple[int | None, int | None]) -> Matrix:
    """Rounds to the nearest code, where a block's largest magnitude is the largest code. None is a whole side."""
    rows, columns = weight.shape
    height, width = block[0] or rows, block[1] or columns
    padded = torch.nn.functional.pad(weight.float(), (0, -columns % width, 0, -rows % height))
    blocks = padded.unflatten(1, (-1, width)).unflatten(0, (-1, height))
    largest = torch.finfo(dtype).max if dtype.is_floating_point else torch.iinfo(dtype).max
    scales = (blocks.abs().amax((1, 3), keepdim=True) / largest).clamp(min=torch.finfo(torch.float32).tiny)
    values = (blocks / scales).reshape(padded.shape)[:rows, :columns].clamp(-largest, largest)
    codes = (values if dtype.is_floating_point else values.round()).to(dtype)
    return Matrix(codes, 8, scales[:, 0, :, 0].repeat_interleave(height, 0)[:rows], None, width)[0:rows, 0:columns]


class _Operands(torch.nn.Module):
    """What `quantized_matmul` takes after x, as buffers, so that they are arguments of a step's program."""

    def __init__(self, matrices: Sequence[Sequence[Matrix]], leading_shape: Sequence[int]) -> None:
        """Each expert, or else the only matrix, is a sequence of parts that continue each other."""
        super().__init__()
        first = matrices[0][0]

        def joined(name: str) -> Tensor:
            return torch.stack([torch.cat([getattr(part, name) for part in parts]).T for parts in matrices])

        codes = joined("codes")
        operands = {"codes": ops.pack_int4(codes) if first.bits == 4 and codes.shape[1] % 2 == 0 else codes}
        operands["scales"] = joined("scales")
        if any(part.zero_points is not None for parts in matrices for part in parts):
            matrices = [[_with_zero_points(part) for part in parts] for parts in matrices]
            operands["zero_points"] = joined("zero_points")
        if isinstance(first.groups, Tensor):
            operands["groups"] = torch.stack([torch.as_tensor(parts[0].groups).int() for parts in matrices])
        for name, operand in operands.items():
            self.register_buffer(name, upload(operand.reshape(*leading_shape, *operand.shape[1:]).contiguous()))


def _with_zero_points(matrix: Matrix) -> Matrix:
    if matrix.zero_points is not None:
        return matrix
    return dataclasses.replace(matrix, zero_points=torch.zeros(matrix.scales.shape, dtype=torch.int8))


class PackedWeight(torch.nn.Module):
    """Takes the place of a parameter of [outputs, inputs] or [experts, outputs, inputs].

    The parts of a fused projection are one product, unless they differ in their bits, groups or order of columns.
    """

    def __init__(self, matrices: Sequence[Sequence[Matrix]], shape: torch.Size, dtype: torch.dtype) -> None:
        """Every expert has the same count of parts, of the same forms."""
        super().__init__()
        self.shape, self.dtype, self.device = shape, dtype, torch.device("tpu", 0)
        count = len(matrices[0])
        # Ranks hold different experts, yet need the same program. So the data may not decide how those are joined.
        keeps_apart = len(shape) > 2 and any(isinstance(part.groups, Tensor) for part in matrices[0])
        starts = [i for i in range(count) if i == 0 or keeps_apart or not matrices[0][i].continues(matrices[0][i - 1])]
        self.products = torch.nn.ModuleList(
            _Operands([parts[start:end] for parts in matrices], shape[:-2])
            for start, end in itertools.pairwise([*starts, count])
        )

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([ops.quantized_matmul(x, **dict(each.named_buffers())) for each in self.products], -1)

    @property
    def parts(self) -> list[Tensor]:
        """For the loop over experts, which gives `unpack` one expert's slice of each."""
        return list(self.buffers())

    def unpack(self, *parts: Tensor) -> Tensor:
        given = iter(parts)
        operands = [{name: next(given) for name, _ in each.named_buffers()} for each in self.products]
        return torch.cat([ops.dequantize_matrix(**each, dtype=self.dtype) for each in operands], 1).T
