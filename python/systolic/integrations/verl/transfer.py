"""Broadcasts named tensors from one process's host memory to others', through a Gloo group made for the purpose."""

import datetime
import json
import socket
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch._C._distributed_c10d import ProcessGroupGloo, Store, TCPStore

# The first weight may have to wait for the compile of its gather.
_TIMEOUT = datetime.timedelta(minutes=30)


class Meeting(NamedTuple):
    """Where the sender's store listens, and how many processes take part. The sender is rank 0."""

    host: str
    port: int
    size: int


def open_store(host: str) -> TCPStore:
    """The sender's. By itself a store would listen on every interface."""
    listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    port, descriptor = listener.getsockname()[1], listener.detach()
    return TCPStore(host, port, is_master=True, timeout=_TIMEOUT, wait_for_workers=False, master_listen_fd=descriptor)


def send(store: Store, size: int, weights: Iterable[tuple[str, torch.Tensor]]) -> None:
    group: Any = ProcessGroupGloo(store, 0, size, _TIMEOUT)
    for name, weight in weights:
        header = json.dumps([name, str(weight.dtype).removeprefix("torch."), weight.shape]).encode()
        for part in (torch.tensor(len(header)), torch.tensor(list(header), dtype=torch.uint8), weight.detach().cpu()):
            _broadcast(group, part.contiguous())
    _broadcast(group, torch.tensor(0))
    group.barrier().wait()


def receive(meeting: Meeting, rank: int) -> Iterator[tuple[str, torch.Tensor]]:
    """Yields each tensor as it arrives, on the CPU."""
    store = TCPStore(meeting.host, meeting.port, timeout=_TIMEOUT)
    group: Any = ProcessGroupGloo(store, rank, meeting.size, _TIMEOUT)

    def take(shape: list[int], dtype: torch.dtype) -> torch.Tensor:
        return _broadcast(group, torch.empty(shape, dtype=dtype, device="cpu"))

    while length := int(take([], torch.int64)):
        name, dtype, shape = json.loads(bytes(take([length], torch.uint8).tolist()))
        yield name, take(shape, getattr(torch, dtype))
    group.barrier().wait()


def _broadcast(group: Any, tensor: torch.Tensor) -> torch.Tensor:
    """As bytes, since Gloo lacks some dtypes."""
    group.broadcast(tensor.view(-1).view(torch.uint8), 0).wait()
    return tensor
