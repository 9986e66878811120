"""What differs in Python between the versions of PyTorch. `src/shim/versions.h` has what differs in C++."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

IS_OLDER = torch.__version__ < "2.13"  # It compares as a version.

# Older ones give a traced LSTM's last state an extra dimension.
TRACES_RNNS = not IS_OLDER
TRACES_ATTENTION_BACKWARD = not IS_OLDER
FSDP_ASKS_IF_COMPILING = torch.__version__ < "2.12"


def is_inplace_view(op: "torch._ops.OpOverload[Any, Any]") -> bool:
    """Newer ones trace `x.data = y` as an op that lacks the tag."""
    return torch.Tag.inplace_view in op.tags or op.name() == "aten::shallow_copy_data_"


def set_annotation(variable: object, annotation: dict[str, bool]) -> None:
    """Sets what one of Dynamo's contexts notes on the nodes within it. Newer ones keep that in a field of its own."""
    setattr(variable, "annotation" if hasattr(variable, "annotation") else "target_values", annotation)


def collective(module: ModuleType, name: str) -> Callable[..., Any]:
    """By its present name. Newer ones warn of the former."""
    former = {
        "all_gather_single": "all_gather_into_tensor" if module is torch.distributed else "all_gather_tensor",
        "reduce_scatter_single": "reduce_scatter_tensor",
    }
    function: Callable[..., Any] = getattr(module, name, None) or getattr(module, former[name])
    return function
