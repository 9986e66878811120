"""Sends the graphs that plain `torch.compile` finds on the device to our backend, and leaves all others to Inductor."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from systolic import _C

OPTION_NAMES = (
    "async_compile",
    "bounded_dynamism",
    "bucket_size",
    "custom_module_name",
    "debug_callback",
    "name",
    "num_dynamic_buckets",
    "serializable",
)


def register() -> None:
    """Wraps the object that stands for Inductor, which exists before Dynamo is imported."""
    wrapper: Any = torch._TorchCompileInductorWrapper
    initialize, compare, call_inductor = wrapper.__init__, wrapper.__eq__, wrapper.__call__

    @functools.wraps(initialize)
    def keeping_our_options(self: Any, mode: str | None, options: dict[str, Any] | None, *rest: Any) -> None:
        self.tpu_options = {name: value for name, value in (options or {}).items() if name in OPTION_NAMES}
        initialize(self, mode, options and {key: options[key] for key in options if key not in OPTION_NAMES}, *rest)
        from systolic._compile import fakes

        fakes.register()
        if _C.is_started():
            from systolic._compile import dynamo

            dynamo.configure()

    @functools.wraps(compare)
    def comparing_our_options(self: Any, other: Any) -> bool:
        return bool(compare(self, other) and self.tpu_options == other.tpu_options)

    @functools.wraps(call_inductor)
    def routed(self: Any, graph: torch.fx.GraphModule, inputs: Sequence[Any], **keywords: Any) -> Any:
        if not uses_device(graph, inputs):
            return call_inductor(self, graph, inputs, **keywords)
        from systolic._compile.backend import compile_graph

        return compile_graph(graph, inputs, options=self.tpu_options, name=getattr(self, "name", None))

    wrapper.__init__, wrapper.__eq__, wrapper.__call__ = keeping_our_options, comparing_our_options, routed


def uses_device(graph: torch.fx.GraphModule, inputs: Sequence[Any]) -> bool:
    """Whether any tensor that the graph takes or makes is on the device."""
    modules = [module for module in graph.modules() if isinstance(module, torch.fx.GraphModule)]
    values = [node.meta.get("example_value", node.meta.get("val")) for module in modules for node in module.graph.nodes]
    leaves = torch.utils._pytree.tree_leaves([list(inputs), values])
    return any(isinstance(leaf, torch.Tensor) and leaf.device.type == "tpu" for leaf in leaves)
