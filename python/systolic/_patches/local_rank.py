"""A script for CUDA names its device by the local rank. Where PyTorch compares devices, that must be tpu:0."""

import functools
from types import ModuleType
from typing import Any

import torch

from systolic._runtime import startup

_OWN = torch.device("tpu", 0)


def _without_alias(device: Any) -> Any:
    is_indexed = isinstance(device, torch.device) and device.type == "tpu" and device.index
    return _OWN if is_indexed and device.index == startup.adopt_local_rank() else device


def adapt_loading(serialization: ModuleType) -> None:
    validate = serialization._validate_device

    @functools.wraps(validate)
    def validating(location: Any, backend_name: str) -> Any:
        return validate(_without_alias(torch.device(location)) if backend_name == "tpu" else location, backend_name)

    vars(serialization)["_validate_device"] = validating


def adapt_fake_tensors(fake_tensor: ModuleType) -> None:
    create = fake_tensor.FakeTensor.__new__

    @functools.wraps(create)
    def creating(*args: Any, **kwargs: Any) -> Any:
        fake = create(*args, **kwargs)
        if (own := _without_alias(fake.fake_device)) is _OWN:
            fake.fake_device = own
        return fake

    fake_tensor.FakeTensor.__new__ = staticmethod(creating)


def adapt_fsdp(utilities: ModuleType) -> None:
    device_from = utilities._get_device_from_device_id
    vars(utilities)["_get_device_from_device_id"] = lambda *args: _without_alias(device_from(*args))


def make_room_for_streams(functions: Any) -> None:
    """PyTorch keeps a stream for each device here, and looks one up by its index before the backend sees that."""
    if rank := startup.adopt_local_rank():
        functions._streams = [None] * (rank + 1)


def adapt_remote_device(module: ModuleType) -> None:
    """As on CUDA, libraries write "rank:1/tpu:1". A shard must be on that very device, which its rank calls tpu:0."""
    parse = module._remote_device.__init__

    @functools.wraps(parse)
    def parse_for_its_rank(self: Any, *args: Any, **kwargs: Any) -> None:
        parse(self, *args, **kwargs)
        if self._rank is not None and self._device.type == "tpu":
            self._device = _OWN

    module._remote_device.__init__ = parse_for_its_rank
