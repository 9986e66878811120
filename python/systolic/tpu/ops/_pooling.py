"""Max pooling that keeps no indices. XLA drops those of the ATen ops, and finds them again for the gradient."""

from collections.abc import Callable, Sequence

import torch

aten = torch.ops.aten
_Ints = Sequence[int]


def _in_two_or_three_dimensions(dims: int, x: torch.Tensor, *window: _Ints) -> tuple[torch.Tensor, list[list[int]]]:
    if any(len(each) != dims for each in window):
        raise ValueError(
            f"max_pool{dims}d: the kernel size, stride, padding and dilation must each have {dims} entries"
        )
    if dims > 1:
        return x.detach(), [list(each) for each in window]
    return x.detach().unsqueeze(-2), [[first, *each] for first, each in zip((1, 1, 0, 1), window, strict=True)]


def _forward(dims: int) -> Callable[..., torch.Tensor]:
    pool = aten.max_pool3d_with_indices if dims == 3 else aten.max_pool2d_with_indices

    def max_pool(
        input: torch.Tensor,  # noqa: A002
        kernel_size: _Ints,
        stride: _Ints,
        padding: _Ints,
        dilation: _Ints,
        ceil_mode: bool,
    ) -> torch.Tensor:
        """The maxima alone. It is not differentiable."""
        x, window = _in_two_or_three_dimensions(dims, input, kernel_size, stride, padding, dilation)
        maxima: torch.Tensor = pool(x, *window, ceil_mode)[0]
        return maxima.squeeze(-2) if dims == 1 else maxima

    return max_pool


def _backward(dims: int) -> Callable[..., torch.Tensor]:
    pool = aten.max_pool3d_with_indices if dims == 3 else aten.max_pool2d_with_indices
    spread = aten.max_pool3d_with_indices_backward if dims == 3 else aten.max_pool2d_with_indices_backward

    def max_pool_backward(
        grad_output: torch.Tensor,
        input: torch.Tensor,  # noqa: A002
        kernel_size: _Ints,
        stride: _Ints,
        padding: _Ints,
        dilation: _Ints,
        ceil_mode: bool,
    ) -> torch.Tensor:
        """The gradient of the input."""
        x, window = _in_two_or_three_dimensions(dims, input, kernel_size, stride, padding, dilation)
        grad = grad_output.detach().unsqueeze(-2) if dims == 1 else grad_output.detach()
        result: torch.Tensor = spread(grad, x, *window, ceil_mode, pool(x, *window, ceil_mode)[1])
        return result.squeeze(-2) if dims == 1 else result

    return max_pool_backward


max_pool1d, max_pool2d, max_pool3d = map(_forward, (1, 2, 3))
max_pool1d_backward, max_pool2d_backward, max_pool3d_backward = map(_backward, (1, 2, 3))
