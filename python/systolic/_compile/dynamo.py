"""What Dynamo must know of the device."""

import functools

import torch
from torch._dynamo import config, device_interface

from systolic import tpu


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
    # Dynamo registers a stand-in under our name at its first use, over any earlier interface.
    device_interface.get_registered_device_interfaces()
    device_interface.register_interface_for_device("tpu", _Interface)
