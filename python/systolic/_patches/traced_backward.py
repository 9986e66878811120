"""Has Dynamo trace `backward()` and `torch.autograd.grad` where that is safe, and keeps it from doing so elsewhere.

Dynamo's traced pass runs no gradient hook, and stops at the graph's inputs. It checks for neither, so we do: when the
pass is traced, and in a guard at each later call.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch._dynamo import config
from torch._dynamo.exc import unimplemented
from torch._dynamo.guards import _get_closure_vars, install_guard
from torch._dynamo.variables.tensor import TensorVariable
from torch._dynamo.variables.torch import TorchInGraphFunctionVariable

from systolic import _C


def trace(_module: Any) -> None:
    # Newer versions look method_backward up in a table, so replacing that would change nothing.
    method, call = TensorVariable.call_method, TorchInGraphFunctionVariable.call_function

    def checked_method(self: TensorVariable, tx: Any, name: str, *args: Any, **kwargs: Any) -> Any:
        with _tracing(tx, accumulates=True) if name == "backward" else contextlib.nullcontext():
            return method(self, tx, name, *args, **kwargs)

    def checked_call(self: TorchInGraphFunctionVariable, translator: Any, *args: Any, **kwargs: Any) -> Any:
        with _tracing(translator, accumulates=False) if self.value is torch.autograd.grad else contextlib.nullcontext():
            return call(self, translator, *args, **kwargs)

    TensorVariable.call_method = checked_method  # type: ignore[method-assign]
    TorchInGraphFunctionVariable.call_function = checked_call  # type: ignore[method-assign,assignment]


@contextlib.contextmanager
def _tracing(translator: Any, accumulates: bool) -> Iterator[None]:
    """Unasked, a pass is traced only where a graph break would be an error."""
    output = translator.output
    inputs = [each for each in output.graphargs if isinstance(each.example, torch.Tensor)]
    is_wanted = config.trace_autograd_ops or output.root_tx.one_graph
    if not is_wanted or all(each.example.device.type != "tpu" for each in inputs):
        yield
        return
    if output.side_effects.tensor_hooks:
        _refuse("The function registers a gradient hook on one of its inputs, which a traced pass would not run.")
    for each in (each for each in inputs if each.example.requires_grad):
        if _has_hooks(each.example, accumulates):
            _refuse(f"{each.source.name} has a gradient hook, such as DDP's, which a traced pass would not run.")
        install_guard(each.source.make_guard(functools.partial(_guard, each.example.is_leaf, accumulates)))
    passes = _count_passes(output)
    with config.patch(trace_autograd_ops=True):
        yield
    if _count_passes(output) == passes:
        _refuse("The loss comes from tensors that were computed outside the function, where a traced pass cannot go.")


def _count_passes(output: Any) -> int:
    return len(output.graph.find_nodes(op="call_function", target=torch.autograd.grad))


def _has_hooks(tensor: torch.Tensor, accumulates: bool) -> bool:
    if tensor._backward_hooks or tensor.retains_grad:
        return True
    return accumulates and bool(tensor._post_accumulate_grad_hooks or _C.accumulator_has_hooks(tensor))


def _guard(is_leaf: bool, accumulates: bool, builder: Any, guard: Any) -> None:
    """It belongs to the root, since Dynamo skips a parameter's own guards while its module is unchanged."""

    def is_as_traced(tensor: torch.Tensor) -> bool:
        return tensor.is_leaf == is_leaf and not _has_hooks(tensor, accumulates)

    code = [f"has_autograd_state_as_traced({builder.arg_ref(guard)})"]
    names = {**_get_closure_vars(), "has_autograd_state_as_traced": is_as_traced}
    builder.add_python_lambda_leaf_guard_to_root(code, code, names)


def _refuse(cause: str) -> None:
    unimplemented(
        gb_type="A backward pass that cannot be traced",
        context="",
        explanation=cause,
        hints=["Run the backward pass outside the compiled function, or compile it without fullgraph=True."],
    )
