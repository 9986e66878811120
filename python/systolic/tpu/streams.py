"""Streams and events. All streams feed one queue that runs in order, so every wait between them holds at once."""

import contextlib
from typing import Self, cast

import torch

from systolic import _C
from systolic._base.dynamo import is_tracing_whole_graph
from systolic._runtime import accelerator
from systolic.tpu._device import DeviceLike, check_device

_CORES = {
    **dict.fromkeys(("dense", "tensor", "tc", "tensorcore", "tensor_core"), "dense"),
    **dict.fromkeys(("sparse", "sc", "sparsecore", "sparse_core", "sparseoffload"), "sparse"),
    **dict.fromkeys(("none", "unpinned"), None),
}
_DEVICE_TYPE = int(torch._C._autograd.DeviceType.PrivateUse1.value)

_dense_streams: set[int] = set()


class Stream(torch.Stream):
    """A stream. `pinned` names the kind of core that it is meant for. "sparsecore" has XLA offload its ops."""

    def __new__(cls, device: DeviceLike = None, priority: int = 0, *, pinned: str | None = None) -> Self:
        """Makes a new stream."""
        check_device(device)
        if pinned is not None and str(pinned).lower() not in _CORES:
            raise ValueError(f"pinned must be None or one of {', '.join(_CORES)}, but got {pinned!r}")
        stream = super().__new__(cls, torch.device("tpu", 0), priority=priority)
        core = _CORES[str(pinned).lower()]
        if core == "sparse":
            pinned_id = stream.stream_id | _C.SPARSE_STREAM
            return super().__new__(cls, stream_id=pinned_id, device_index=0, device_type=_DEVICE_TYPE)
        if core == "dense":
            _dense_streams.add(stream.stream_id)
        return stream

    @property
    def is_dense(self) -> bool:
        """Whether the stream is pinned to the TensorCore."""
        return self.stream_id in _dense_streams

    @property
    def is_sparse(self) -> bool:
        """Whether the stream is pinned to the SparseCores."""
        return bool(self.stream_id & _C.SPARSE_STREAM)

    def record_event(self, event: torch.Event | None = None) -> torch.Event:
        """Records the event, or a new one, and returns it."""
        event = Event() if event is None else event
        event.record(self)
        return event

    @staticmethod
    def priority_range() -> tuple[int, int]:
        """The least and greatest priority, which are equal."""
        return (0, 0)


class _EventType(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, torch.Event) and instance.device.type == "tpu"


class Event(torch.Event, metaclass=_EventType):
    """A point in the device's work. `elapsed_time` is between two completions as the host saw them."""

    def __new__(
        cls,
        enable_timing: bool = False,
        blocking: bool = False,
        interprocess: bool = False,
        external: bool = False,
    ) -> Self:
        """Makes a plain torch.Event, because `elapsed_time` refuses an instance of a subclass."""
        return cast(
            "Self", torch.Event("tpu", enable_timing=enable_timing, blocking=blocking, interprocess=interprocess)
        )


def _stream_with_id(stream_id: int) -> Stream:
    return torch.Stream.__new__(Stream, stream_id=stream_id, device_index=0, device_type=_DEVICE_TYPE)


def default_stream(device: DeviceLike = None) -> Stream:
    """The stream whose id is 0."""
    check_device(device)
    return _stream_with_id(0)


def current_stream(device: DeviceLike = None) -> Stream:
    """This thread's stream."""
    check_device(device)
    # Dynamo's own streams survive no graph break, so they are used only where there can be none.
    if is_tracing_whole_graph():
        return cast("Stream", torch.accelerator.current_stream())
    accelerator.choose()
    return _stream_with_id(torch.accelerator.current_stream().stream_id)


def set_stream(stream: torch.Stream | None) -> None:
    """Makes the stream this thread's. None does nothing."""
    if stream is not None:
        accelerator.choose()
        torch.accelerator.set_stream(stream)


class StreamContext(contextlib.ContextDecorator):
    """Makes the stream this thread's within a `with` block. None does nothing."""

    def __init__(self, stream: torch.Stream | None) -> None:
        self.stream = stream
        self._previous: list[Stream | None] = []

    def __enter__(self) -> None:
        self._previous.append(None if self.stream is None else current_stream())
        set_stream(self.stream)

    def __exit__(self, *exception: object) -> None:
        set_stream(self._previous.pop())

    def _recreate_cm(self) -> "StreamContext":
        # Several threads may be within a function that this decorates.
        return StreamContext(self.stream)


def stream(stream: torch.Stream | None) -> StreamContext:
    """Makes the stream this thread's within a `with` block. None does nothing."""
    if is_tracing_whole_graph():
        return cast("StreamContext", contextlib.nullcontext() if stream is None else stream)
    return StreamContext(stream)
