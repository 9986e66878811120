"""Exports a model as a StableHLO module, for any runtime that reads one."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

__all__ = ["StableHloModule", "to_stablehlo"]


@dataclasses.dataclass(frozen=True)
class StableHloModule:
    """A module with static shapes, which checks no indices.

    `main` takes the tensors among the model's inputs, and then the weights. It returns the tensors among the model's
    outputs, and then the new value of each thing named in `updated`.
    """

    text: str
    weights: dict[str, torch.Tensor]
    """On the CPU, in the order in which `main` takes them."""
    updated: list[str]
    """The buffers and inputs that the model changes in place."""

    def save(self, directory: str | os.PathLike[str]) -> None:
        """Writes `module.mlir` and `weights.safetensors`, in which each name begins with its place, to sort by."""
        try:
            from safetensors.torch import save_file
        except ImportError as error:
            raise ImportError("saving a module's weights needs safetensors: pip install safetensors") from error
        folder = Path(directory)
        folder.mkdir(parents=True, exist_ok=True)
        save_file(
            {f"{place:06}.{name}": weight for place, (name, weight) in enumerate(self.weights.items())},
            folder / "weights.safetensors",
        )
        (folder / "module.mlir").write_text(self.text)


def to_stablehlo(
    model: "torch.nn.Module | torch.export.ExportedProgram",
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
) -> StableHloModule:
    """For inputs like the given ones, which for an exported program default to its own examples."""
    from systolic._compile.standalone import lower_exported

    if not isinstance(model, torch.export.ExportedProgram):
        model = torch.export.export(model, tuple(args or ()), dict(kwargs or {}))
    elif args is None and kwargs is None:
        if model.example_inputs is None:
            raise ValueError("this exported program has no example inputs; pass some")
        args, kwargs = model.example_inputs
    return StableHloModule(*lower_exported(model, tuple(args or ()), dict(kwargs or {})))
