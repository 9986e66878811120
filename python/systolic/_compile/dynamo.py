"""What Dynamo must know of the device."""

import functools
from typing import Any

import torch
from torch._dynamo import config, device_interface, graph_bytecode_inputs
from torch._dynamo.variables.optimizer import OptimizerVariable

from systolic import _versions, tpu
from systolic._compile import fakes


class _Interface(device_interface.DeviceInterface):
    Event = torch.Event
    Stream = torch.Stream
    device = tpu.device
    current_device = staticmethod(tpu.current_device)
    current_stream = staticmethod(tpu.current_stream)
    device_count = staticmethod(tpu.device_count)
    get_device_properties = staticmethod(tpu.get_device_properties)
    is_available = staticmethod(tpu.is_available)
    is_bf16_supported = staticmethod(tpu.is_bf16_supported)
    set_device = staticmethod(tpu.set_device)
    set_stream = staticmethod(tpu.set_stream)
    stream = staticmethod(tpu.stream)
    synchronize = staticmethod(tpu.synchronize)

    class Worker(device_interface.DeviceInterface.Worker):
        current_device = staticmethod(tpu.current_device)
        get_device_properties = staticmethod(tpu.get_device_properties)


@functools.cache
def configure() -> None:
    """Called once `torch.compile` is known to be meant for the device."""
    config.allow_rnn |= _versions.TRACES_RNNS
    fakes.register()
    _keep_steps_on_device()
    # Dynamo registers a stand-in under our name at its first use, over any earlier interface.
    device_interface.get_registered_device_interfaces()
    device_interface.register_interface_for_device("tpu", _Interface)


def _keep_steps_on_device() -> None:
    """Dynamo does this for CUDA. Counters on the CPU would cost several ops for each weight at each step."""
    set_capturable = OptimizerVariable._set_capturable

    def for_our_device_too(self: OptimizerVariable, translator: Any) -> None:
        for group in self.value.param_groups:
            is_new_here = all(each.device.type == "tpu" and each not in self.value.state for each in group["params"])
            if is_new_here and "capturable" in group:
                group["capturable"] = True
        set_capturable(self, translator)

    OptimizerVariable._set_capturable = for_our_device_too  # type: ignore[method-assign,assignment]


def skip_stream_lookup(graph: torch.fx.GraphModule) -> None:
    """Before each call Dynamo looks up the current stream, in case the graph wants it, at the cost of a launch."""
    lookups = graph_bytecode_inputs.index_to_bytecode_constructor
    modules = [module for module in graph.modules() if isinstance(module, torch.fx.GraphModule)]
    uses_streams = any(
        node.target is graph_bytecode_inputs.get_external_object_by_index
        or str(node.target).startswith("streams.")
        or node.meta.get("custom", {}).get("stream") is not None
        for module in modules
        for node in module.graph.nodes
    )
    if len(lookups) == 1 and not uses_streams:
        lookups.clear()
