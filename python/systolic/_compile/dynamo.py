"""What Dynamo must know of the device."""

import functools

import torch
from torch._dynamo import config, device_interface, graph_bytecode_inputs

from systolic import tpu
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
    config.allow_rnn = True
    fakes.register()
    # Dynamo registers a stand-in under our name at its first use, over any earlier interface.
    device_interface.get_registered_device_interfaces()
    device_interface.register_interface_for_device("tpu", _Interface)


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
