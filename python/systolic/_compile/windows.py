"""Finds writes through `unfold`, for which PyTorch's tracer sets to zero what lies between and after the windows."""

import torch
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves

_UNFOLDS = ("unfold", torch.Tensor.unfold, torch.ops.aten.unfold, torch.ops.aten.unfold.default)


def are_written(graph: GraphModule) -> bool:
    """For a graph of Dynamo's, whose example values are as its last op left them."""
    modules = [module for module in graph.modules() if isinstance(module, GraphModule)]
    return any(_is_written(node) for module in modules for node in module.graph.nodes if node.target in _UNFOLDS)


def _is_written(view: Node) -> bool:
    windows, value = _tensors(view), view.meta.get("example_value")
    for user in view.users:
        results = _tensors(user)
        # Writes are not counted under inference_mode, nor those of foreach ops.
        has_changed = "_foreach_" in user.name or any(x.is_inference() or x._version for x in windows)
        # An op in place returns its argument, or nothing.
        returns_nothing = user.op != "output" and user.meta.get("example_value") is None
        if has_changed and (returns_nothing or any(result is value for result in results)):
            return True
        is_view = any(torch._C._is_alias_of(x, y) for x in windows for y in results)  # type: ignore[attr-defined]
        if is_view and _is_written(user):
            return True
    return False


def _tensors(node: Node) -> list[torch.Tensor]:
    return [each for each in tree_leaves(node.meta.get("example_value")) if isinstance(each, torch.Tensor)]
