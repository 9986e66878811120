"""Records a function's ops on data-less tensors, as one program."""

import contextlib
from collections.abc import Callable, Sequence

import torch
from torch.utils import _pytree as pytree

from systolic import _C


def _outside_inference_mode() -> contextlib.AbstractContextManager[object]:
    return torch.inference_mode(mode=False) if torch.is_inference_mode_enabled() else contextlib.nullcontext()


class Recording:
    """The ops that `function` performs on tensors like `examples`, which may be on any device, even "meta".

    The function runs once, on placeholders, and returns tensors in any nesting of tuples, lists and dicts. Tensors that
    it takes from outside are captured with their present values. Recordings may be made and called within others.
    """

    def __init__(self, function: Callable[..., object], *examples: torch.Tensor) -> None:
        def run_on(placeholders: Sequence[torch.Tensor]) -> list[torch.Tensor]:
            for placeholder, example in zip(placeholders, examples, strict=True):
                placeholder.requires_grad_(example.requires_grad)
            outputs, self._structure = pytree.tree_flatten(function(*placeholders))
            for output in outputs:
                if not isinstance(output, torch.Tensor):
                    raise TypeError(f"a recorded function must return only tensors, but it returned {output!r}")
            return outputs

        with _outside_inference_mode():
            self._native = _C.Recorded(run_on, [torch.empty_like(example, device="meta") for example in examples])

    def __call__(self, *inputs: torch.Tensor) -> object:
        """Runs the ops as one program, outside autograd. Inputs that the function changed in place are changed."""
        return pytree.tree_unflatten(self._native.call(inputs), self._structure)

    @property
    def stablehlo(self) -> str:
        """The program's text."""
        return self._native.stablehlo(_C.PRINT_PLAIN)
