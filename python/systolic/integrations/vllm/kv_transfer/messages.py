"""What passes between two servers. It is JSON and raw bytes, and the receiver sets every size."""

import socket
import zlib
from io import BufferedIOBase
from typing import Annotated, Any

import msgspec
import torch

from systolic.integrations.vllm.kv_transfer.settings import Settings

PATIENCE_SECONDS = 30
"""For how long a peer may be silent. A worker answers only between two steps."""
FAILURES = (OSError, ValueError, msgspec.MsgspecError)
"""What a missing or mistaken peer causes."""

_LONGEST_LINE = 1 << 20
_Count = Annotated[int, msgspec.Meta(ge=0)]
_Address = tuple[str, Annotated[int, msgspec.Meta(gt=0, lt=1 << 16)]]


class Ticket(msgspec.Struct, frozen=True):  # type: ignore[call-arg]
    number: int
    """A prefill server counts its tickets, so that a worker can tell one that is gone from one that is yet to come."""
    secret: str


class Offer(msgspec.Struct):
    """A prefill server's part of `kv_transfer_params`."""

    remote_ticket: Ticket
    remote_workers: list[Annotated[list[_Address], msgspec.Meta(min_length=1)]]
    """By stage of the pipeline, and then by tensor-parallel rank."""

    @classmethod
    def read(cls, params: dict[str, Any], settings: Settings) -> "Offer":
        offer: Offer = msgspec.convert(params, cls)
        for stage in offer.remote_workers:
            for host, _ in stage:
                settings.check_source(host)
        return offer


class Fetch(msgspec.Struct, tag=True):  # type: ignore[call-arg]
    ticket: Ticket
    model: str
    prompt: str
    """Both are digests."""
    pages: tuple[_Count, _Count]
    """Where they start and stop within the prompt."""
    heads: tuple[_Count, _Count]
    """Likewise, among all of the model's key-value heads."""
    layers: list[str]


class Release(msgspec.Struct, tag=True):  # type: ignore[call-arg]
    ticket: Ticket


class Reply(msgspec.Struct):
    """The bytes of those layers' tensors follow it."""

    error: str = ""
    layers: list[str] = []
    checksum: int = 0


def connect(address: tuple[str, int]) -> BufferedIOBase:
    """A stream, which closes its socket."""
    with socket.create_connection(address, PATIENCE_SECONDS) as connection:
        return connection.makefile("rwb")


def send(stream: BufferedIOBase, message: msgspec.Struct) -> None:
    stream.write(msgspec.json.encode(message) + b"\n")
    stream.flush()


def receive(stream: BufferedIOBase, kind: Any) -> Any:
    if not (line := stream.readline(_LONGEST_LINE)):
        raise ConnectionError("the other server left without an answer")
    return msgspec.json.decode(line, type=kind)


def send_layers(stream: BufferedIOBase, layers: dict[str, list[torch.Tensor]]) -> None:
    parts = [_bytes_of(tensor) for tensors in layers.values() for tensor in tensors]
    send(stream, Reply(layers=list(layers), checksum=_checksum(parts)))
    stream.writelines(parts)
    stream.flush()


def receive_tensors(stream: BufferedIOBase, reply: Reply, tensors: list[torch.Tensor]) -> None:
    parts = [_bytes_of(tensor) for tensor in tensors]
    if any(stream.readinto(part) != len(part) for part in parts):
        raise ConnectionError("the prefill server left before it had sent every page")
    if _checksum(parts) != reply.checksum:
        raise ValueError("the pages were damaged on their way")


def _bytes_of(dense: torch.Tensor) -> memoryview:
    return dense.view(-1).view(torch.uint8).numpy().data


def _checksum(parts: list[memoryview]) -> int:
    checksum = 0
    for part in parts:
        checksum = zlib.crc32(part, checksum)
    return checksum
