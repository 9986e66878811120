"""Functions that run as one program for each set of shapes. Serving launches nothing else."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from systolic import _C
from systolic.integrations._serving import upload
from systolic.recording import Recording
from systolic.tpu.distributed import spmd_safe


class Programs:
    """Calls `function(*inputs, *residents)`. An input may be a NumPy array; the residents never change their shapes."""

    def __init__(self, function: Callable[..., object], residents: Sequence[torch.Tensor] = ()) -> None:
        self._function, self._residents = function, residents
        self._recordings: dict[tuple[object, ...], Callable[..., object]] = {}

    def __call__(self, *inputs: torch.Tensor | np.ndarray) -> Any:
        tensors = [each if isinstance(each, torch.Tensor) else upload(each) for each in inputs]
        key = tuple(tensor.shape for tensor in tensors)
        if key not in self._recordings:
            # The ranks of a tensor-parallel model all take the same steps.
            self._recordings[key] = spmd_safe(Recording(self._record, *tensors, *self._residents).__call__)
        return self._recordings[key](*tensors, *self._residents)

    def _record(self, *placeholders: torch.Tensor) -> object:
        # Ranks must share one program, but have numbers of their own, such as the bounds of their vocabulary.
        _C.set_literal(torch.distributed.get_world_size() == 1)
        # Some of vLLM's helpers are decorated with torch.compile, which has nothing to add to a recording.
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            return self._function(*placeholders)
