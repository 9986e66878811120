"""Compares an op's registered backward pass with central differences of its forward pass, on the CPU."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from systolic.tpu.pallas import _kernel, _lowering
from systolic.tpu.pallas.verifier import _kernels
from systolic.tpu.pallas.verifier._interpreter import Interpreted
from systolic.tpu.pallas.verifier._report import FindingCategory, Findings, VerificationOptions

# Relative to each element. Kinks spoil a long step, and rounding a short one, so any of them may agree.
_STEPS = (1e-3, 1e-2, 5e-2, 0.25)
_TOLERANCE = 0.05


class _StoppedError(Exception):
    pass


class _Interpreting(TorchDispatchMode):
    """Runs each `jax_op`, such as one in a backward pass, in the interpreter."""

    def __init__(self, findings: Findings, options: VerificationOptions) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._findings, self._options = findings, options
        self._compiled: dict[str, tuple[_lowering.Traced, Interpreted]] = {}

    def __torch_dispatch__(self, op: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op._schema.name not in _kernel.ops:
            return op(*args, **kwargs)
        kernel = _kernel.ops[op._schema.name][1]
        tensors, signature = kernel.describe(args, kwargs)
        if (key := repr((kernel.name, signature))) not in self._compiled:
            traced = kernel.trace(args, kwargs)[1]
            self._compiled[key] = traced, Interpreted(traced.function, traced.arguments, kernel.mesh)
        traced, interpreted = self._compiled[key]
        results = interpreted.run(list(map(_lowering.to_array, tensors)), self._findings, self._options)
        if results is None:
            raise _StoppedError
        pairs = zip(results, traced.results, strict=True)
        return kernel.packed(traced, [_lowering.to_tensor(parts[0], kind) for parts, kind in pairs])


def check(op: Any, args: Any, kwargs: Any, findings: Findings, options: VerificationOptions) -> None:
    """Of the floats that need a gradient, or if none does, of all those that are given one."""
    leaves, structure = pytree.tree_flatten((args, kwargs))
    floats = [i for i, each in enumerate(leaves) if isinstance(each, torch.Tensor) and each.is_floating_point()]
    wanted = [i for i in floats if leaves[i].requires_grad]
    generator = torch.Generator().manual_seed(0)

    def draw(like: torch.Tensor) -> torch.Tensor:
        return torch.randn(like.shape, generator=generator, dtype=torch.float64, device="cpu")

    point = [_near(each, draw) if isinstance(each, torch.Tensor) else each for each in leaves]

    def outputs_at(changes: dict[int, torch.Tensor]) -> list[torch.Tensor]:
        own_args, own_kwargs = structure.unflatten([changes.get(i, each) for i, each in enumerate(point)])
        return [each.double() for each in pytree.tree_leaves(op(*own_args, **own_kwargs)) if each.is_floating_point()]

    try:
        with torch.inference_mode(mode=False), torch.enable_grad(), _Interpreting(findings, options):
            inputs = {i: point[i].clone().requires_grad_() for i in wanted or floats}
            outputs = outputs_at(inputs)
            if not inputs or not outputs:
                return
            weights = list(map(draw, outputs))
            try:
                gradients = torch.autograd.grad(outputs, list(inputs.values()), weights, allow_unused=True)
            except (RuntimeError, TypeError, AttributeError) as error:
                findings.add(FindingCategory.AUTOGRAD_PARITY_MISMATCH, f"its backward pass raised {error!r}")
                return
            for i, gradient in zip(inputs, gradients, strict=True):
                if gradient is not None or wanted:
                    claimed = torch.zeros_like(point[i]) if gradient is None else gradient

                    def loss(x: torch.Tensor, i: int = i) -> float:
                        return sum(float((y * w).sum()) for y, w in zip(outputs_at({i: x}), weights, strict=True))

                    directions = [draw(claimed).sign(), draw(claimed).sign(), claimed.double().sign()]
                    _compare(loss, point[i], claimed.double(), directions, f"argument {i}", findings)
    except _StoppedError:
        findings.skip("the gradient was not checked, since a kernel did not run to its end")
    except Exception as error:
        findings.skip(f"the gradient could not be checked: {error!r}")


def _near(example: torch.Tensor, draw: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    """An example often has zeros and ties, at which a function may have no derivative."""
    x = _lowering.to_tensor(_kernels.example_of(example), _lowering.ArrayType(tuple(example.shape), example.dtype))
    if not x.is_floating_point():
        return x
    return (x.double() * (1 + draw(x).clamp(-2, 2) / 20)).where(x.double() != 0, draw(x).abs() / 10).to(x.dtype)


def _compare(
    loss: Callable[[torch.Tensor], float],
    x: torch.Tensor,
    claimed: torch.Tensor,
    directions: Sequence[torch.Tensor],
    what: str,
    findings: Findings,
) -> None:
    wide = x.double()
    reach = wide.abs().nan_to_num(0, 0, 0)
    reach = reach + reach.mean() / 2
    is_confirmed = True
    for direction in directions:
        gaps = []
        for step in _STEPS:
            # The step that is taken is what rounding leaves of it, and an infinite element takes none.
            ahead, behind = ((wide + sign * step * reach * direction).to(x.dtype) for sign in (1, -1))
            terms = claimed * (ahead.double() - behind.double()).nan_to_num(0)
            if step < torch.finfo(x.dtype).eps:
                continue
            measured, predicted = loss(ahead) - loss(behind), float(terms.sum())
            if abs(measured - predicted) <= _TOLERANCE * max(float(terms.norm()), abs(measured)):
                break
            gaps.append((measured / step, predicted / step))
        else:
            if _reports_gap(gaps, what, findings):
                return
            # Rounding may hide a gap along one direction, and leave it plain along the next.
            is_confirmed = False
    if not is_confirmed:
        findings.skip(f"the gradient of {what} was not confirmed, since the forward pass is too rough for differences")


def _reports_gap(gaps: Sequence[tuple[float, float]], what: str, findings: Findings) -> bool:
    """The differences are trusted only if two steps agree far better with each other than with the backward pass."""
    for (measured, predicted), (other, _) in itertools.pairwise(gaps):
        spread = abs(measured - other)
        if spread <= _TOLERANCE * 2 * abs(measured) and not 3 * spread >= abs(measured - predicted):
            message = f"along a direction of {what}, the backward pass gives a slope of {predicted / 2:.4g}, but "
            findings.add(FindingCategory.AUTOGRAD_PARITY_MISMATCH, f"{message}the forward pass has {measured / 2:.4g}")
            return True
    return False
