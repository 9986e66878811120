"""A barrier to XLA's optimizations."""

from collections.abc import Sequence

import torch


def optimization_barrier(inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Copies of the tensors. XLA moves, fuses and merges nothing across them, in either pass."""
    return list(torch.ops.tpu._optimization_barrier(list(inputs))) if len(inputs) else []


@torch.library.register_fake("tpu::_optimization_barrier")  # type: ignore[untyped-decorator]
def _shapes(inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    return [torch.empty_like(each) for each in inputs]


def _backward(_ctx: object, grads: list[torch.Tensor | None]) -> list[torch.Tensor | None]:
    passed = iter(optimization_barrier([grad for grad in grads if grad is not None]))
    return [None if grad is None else next(passed) for grad in grads]


torch.library.register_autograd("tpu::_optimization_barrier", _backward)
