"""What Dynamo must know of the device."""

from typing import Any

import torch
from torch._dynamo import config, device_interface
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource
from torch._dynamo.variables.builder import VariableBuilder
from torch._dynamo.variables.optimizer import OptimizerVariable

from systolic import tpu
from systolic._base import versions
from systolic._diagnostics import labels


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


def allow_rnns(_module: Any) -> None:
    """Only those on the device, since other backends would unroll theirs."""
    wrap_module = VariableBuilder.wrap_module

    def for_our_device(self: VariableBuilder, value: torch.nn.Module) -> Any:
        if not isinstance(value, torch.nn.RNNBase) or all(each.device.type != "tpu" for each in value.parameters()):
            return wrap_module(self, value)
        with config.patch(allow_rnn=True):
            return wrap_module(self, value)

    VariableBuilder.wrap_module = for_our_device  # type: ignore[method-assign]


def register_interface(_module: Any) -> None:
    # Dynamo registers a stand-in under our name at its first use, over any earlier interface.
    device_interface.get_registered_device_interfaces()
    device_interface.register_interface_for_device("tpu", _Interface)


def follow_pinned_streams(streams: Any) -> None:
    """Notes a node's kind of core, in place of its stream.

    AOTAutograd would order the streams by a GPU's timings, though ours feed one queue.
    """
    enter = streams.StreamContextVariable.enter

    def noting_cores(self: Any, *args: Any) -> Any:
        stream = self.get_stream()
        if stream.device.type == "tpu":
            versions.set_annotation(self, {})
        if isinstance(stream.value, tpu.Stream):
            versions.set_annotation(self, {labels.OFFLOADS: stream.value.is_sparse})
            if stream.source:
                install_guard(AttrSource(stream.source, "is_sparse").make_guard(GuardBuilder.CONSTANT_MATCH))
        return enter(self, *args)

    streams.StreamContextVariable.enter = noting_cores


def keep_steps_on_device(_module: Any) -> None:
    """Dynamo does this for CUDA. Counters on the CPU would cost several ops for each weight at each step."""
    set_capturable = OptimizerVariable._set_capturable

    def for_our_device_too(self: OptimizerVariable, translator: Any) -> None:
        for group in self.value.param_groups:
            is_new_here = all(each.device.type == "tpu" and each not in self.value.state for each in group["params"])
            if is_new_here and "capturable" in group:
                group["capturable"] = True
        set_capturable(self, translator)

    OptimizerVariable._set_capturable = for_our_device_too  # type: ignore[method-assign,assignment]
