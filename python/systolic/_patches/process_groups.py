"""Lets `torch.distributed` be used on the device as it is on CUDA, and on the CPU as it is without Systolic."""

import functools
from typing import Any

import torch
import torch.distributed as dist

from systolic import _C
from systolic._distributed.backend import BACKEND_NAME, backend_of
from systolic._runtime import accelerator, startup
from systolic.tpu import distributed


def choose_default_backends(c10d: Any) -> None:
    make_group = c10d._new_process_group_helper

    @functools.wraps(make_group)
    def making_group(*args: Any, **kwargs: Any) -> Any:
        # Importing the fake backend resets its list of devices.
        if "tpu" not in (faked := dist.Backend.backend_capability["fake"]):
            faked.append("tpu")
        group, store = make_group(*args, **kwargs)
        if isinstance(group, dist.ProcessGroup):
            _set_default_backend(group)
        return group, store

    c10d._new_process_group_helper = making_group


def _set_default_backend(group: dist.ProcessGroup) -> None:
    """PyTorch takes it to be Gloo where none is named, and once any plugin is registered, to be none for a list."""
    kinds = dist.ProcessGroup.BackendType
    if backend_of(group):
        group._set_default_backend(kinds.CUSTOM)
    elif group.name() == "undefined":
        group._set_default_backend(kinds.GLOO)


def add_windows(_module: Any) -> None:
    """PyTorch would ask the backend's C++ class, and our windows are written in Python."""
    group_type: Any = dist.ProcessGroup
    backend_type: Any = _C.Backend
    create, supports = group_type.new_window, group_type.supports_window

    def new_window(group: dist.ProcessGroup, tensor: torch.Tensor | None = None) -> Any:
        return distributed.new_window(tensor, group) if backend_of(group) else create(group, tensor)

    group_type.new_window = new_window
    group_type.supports_window = property(lambda group: bool(backend_of(group)) or supports.__get__(group))
    backend_type.new_window, backend_type.supports_window = distributed._window_on, True


def accept_device_id(_module: Any) -> None:
    """PyTorch compares it with the accelerator, and its index with the count of devices, before the backend sees it."""
    initialize = dist.init_process_group

    @functools.wraps(initialize)
    def initializing(*args: Any, **kwargs: Any) -> None:
        given, rank = kwargs.get("device_id"), startup.adopt_local_rank()
        if isinstance(given, torch.device) and given.type == "tpu":
            accelerator.choose()
        if not accelerator.is_hidden and given in (rank, torch.device("tpu", rank)):
            kwargs["device_id"] = torch.device("tpu", 0)
        initialize(*args, **kwargs)
        # A DeviceMesh takes a bound device to mean that the backend can split a group, as NCCL can.
        if (world := dist.group.WORLD) and world.bound_device_id == torch.device("tpu", 0):
            world.bound_device_id = None

    dist.init_process_group = dist.distributed_c10d.init_process_group = initializing


def join_unnamed_groups(c10d: Any) -> None:
    """A group that names no backend serves the accelerator alone, and ranks may differ in whether that is ours yet.

    So here it is always made for the CPU, and each rank adds the device to it without waiting for the others.
    """
    configure, make_group = c10d.BackendConfig.__init__, c10d._new_process_group_helper

    @functools.wraps(configure)
    def configuring(self: Any, backend: Any) -> None:
        configure(self, dist.Backend("cpu:gloo") if backend == dist.Backend.UNDEFINED else backend)

    @functools.wraps(make_group)
    def making_group(*args: Any, **kwargs: Any) -> Any:
        made = make_group(*args, **kwargs)
        _add_device_to_groups()
        return made

    c10d.BackendConfig.__init__ = configuring
    c10d._new_process_group_helper = making_group
    _add_device_to_groups()


def _add_device_to_groups() -> None:
    world = dist.distributed_c10d._world
    for group, (kind, _) in world.pg_map.items():
        if kind == dist.Backend.UNDEFINED and not backend_of(group):
            name, timeout = group.group_name, group._get_backend(group._device_types[0]).options._timeout
            backend = _C.Backend(group.rank(), group.size(), timeout)
            group._register_backend(torch.device("tpu"), dist.ProcessGroup.BackendType.CUSTOM, backend)
            group._set_group_name(name)
            world.pg_backend_config[group] += f",tpu:{BACKEND_NAME}"
