"""Creates the backend of a process group: who its members are, and where their devices lie."""

import contextlib
import datetime
import secrets
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore

from systolic import _C
from systolic._base.dynamo import hide_from_dynamo
from systolic._distributed import watcher
from systolic._distributed.backend import handshake_stage
from systolic._runtime import startup

_COORDINATES = 3


class Position(NamedTuple):
    """Where a rank's device lies. On the host only `place` means anything."""

    place: int
    """In the client's list of devices."""
    slice_index: int
    x: int
    y: int
    z: int
    core: int


positions: dict[int, Position] = {}
"""By global rank, if the default group is ours."""


def create(options: Any, world_size: int | None = None) -> _C.Backend:
    """Waits until every member has called this. A subgroup needs `world_size` if there is no default group."""
    stage = handshake_stage()
    rank, size = options.group_rank, options.group_size
    ranks = list(options.global_ranks_in_group or range(size))
    world_size = world_size or (dist.get_world_size() if options.global_ranks_in_group else size)
    platform = startup.platform()
    if world_size > 1 and platform.communicates and not platform.forms_slices:
        raise NotImplementedError(
            f"On {platform.hardware} a job has one rank, but this one has {world_size}. Run it with "
            "TORCH_TPU_PLATFORM=host; TORCH_TPU_CHECK_TARGET then compiles its collectives for an accelerator too"
        )
    startup.start()
    place, device_count = _C.place_in_slice() if platform.forms_slices else (ranks[rank], world_size)
    if device_count != world_size:
        raise ValueError(
            f"the job has {world_size} ranks, but libtpu found {device_count} devices. Start one process for each "
            "device, and check TORCH_TPU_TOPOLOGY and TORCH_TPU_SLICEBUILDER_ADDRESSES"
        )

    # On a TPU this lasts until the process ends. Through a clone it does not keep the store's server running, and
    # through the count it never reads the addresses of an earlier group of this name.
    generation = (options.store.add("members", 1) - 1) // size
    addresses = PrefixStore(f"gloo/{generation}", options.store.clone())
    gloo: Any = dist.ProcessGroupGloo(addresses, rank, size, options.timeout)
    # A store may outlive a group and hold its keys still, as torchrun's does over restarts.
    rows = _gather(gloo, [secrets.randbits(63), *_own_position(place)])
    store = watcher.GroupStore(PrefixStore(str(rows[0][0]), options.store.clone()), options.group_id, ranks, rank)
    gloo.barrier().wait()

    found = {member: Position(*row[1:]) for member, row in zip(ranks, rows, strict=True)}
    if not options.global_ranks_in_group:
        positions.clear()
        positions.update(found)
    devices = [position.place for position in found.values()]
    backend = _C.Backend(rank, ranks, devices, world_size, options.timeout, gloo, stage == "DISPATCH_STAGE")
    watcher.watch(backend.id, store)
    is_first_of_all = not options.global_ranks_in_group or (size == world_size and not positions)
    if platform.forms_slices and size > 1 and is_first_of_all:
        backend.meet_at_exit()
    return backend


@hide_from_dynamo
def connect(name: Any, timeout: datetime.timedelta) -> _C.Backend:
    """`create` for a group that was made without the device. The shim calls this at its first collective there."""
    c10d: Any = dist.distributed_c10d
    group = c10d._resolve_process_group(name)
    options = c10d._DistributedBackendOptions()
    options.store = PrefixStore("tpu/", c10d._get_process_group_store(group))
    options.group_rank, options.group_size, options.group_id = group.rank(), group.size(), name
    options.global_ranks_in_group = [] if group is dist.group.WORLD else dist.get_process_group_ranks(group)
    options.timeout = timeout
    return create(options)


def _own_position(place: int) -> Position:
    def attribute(name: str, count: int) -> list[int]:
        return [*_C.device_attribute(name), *[0] * count][:count]

    return Position(
        place, *attribute("slice_index", 1), *attribute("coords", _COORDINATES), *attribute("core_on_chip", 1)
    )


def _gather(gloo: Any, own: list[int]) -> list[list[int]]:
    rows = torch.empty(gloo.size(), len(own), dtype=torch.int64, device="cpu")
    gloo.allgather([list(rows)], [torch.tensor(own, device="cpu")]).wait()
    return rows.tolist()


@contextlib.contextmanager
def recording_fake_groups() -> Iterator[None]:
    """Within the block, the collectives of PyTorch's fake process groups are recorded as a real group's would be."""
    device, kinds = torch.device("tpu"), dist.ProcessGroup.BackendType
    world = dist.distributed_c10d._world
    fakes = [group for group in world.pg_map if "tpu:fake" in dist.get_backend_config(group)]
    with contextlib.ExitStack() as stack:
        for group in fakes:
            startup.start()
            ranks, count = dist.get_process_group_ranks(group), dist.get_world_size()
            backend = _C.Backend(group.rank(), ranks, ranks, count, datetime.timedelta(), None, False)
            stack.callback(group._register_backend, device, kinds.CUSTOM, group._get_backend(device))
            name = group.group_name  # It is kept by the backends, and ours has none yet.
            # A group keeps one backend of each kind, and reuses it, so ours takes a kind that is otherwise unused.
            group._register_backend(device, kinds.UCC, backend)
            group._set_group_name(name)
        yield
