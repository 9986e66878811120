"""Graphs: a stretch of a program that is captured once, and replayed as one launch with no Python."""

import contextlib
import itertools
import os
from types import TracebackType
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from systolic import _C
from systolic.tpu import streams
from systolic.tpu._graph_hooks import OF_ALL_GRAPHS, Hook, Hooks

_pool_numbers = itertools.count(1)


def is_current_stream_capturing() -> bool:
    """Whether this thread's ops are being captured."""
    return _C.is_capturing()


def graph_pool_handle() -> tuple[int, int]:
    """A name for a memory pool. All graphs share the device's memory anyway, and may be replayed in any order."""
    return (0, next(_pool_numbers))


def check_error_mode(mode: str) -> None:
    if mode not in ("global", "thread_local", "relaxed"):
        raise ValueError(f"capture_error_mode must be global, thread_local or relaxed, but got {mode!r}")


class TPUGraph(_C.Graph):
    """As `torch.cuda.CUDAGraph`. It compiles at its first replay, or at `instantiate()`."""

    def __init__(self, keep_graph: bool = False) -> None:
        super().__init__()
        self._hooks = Hooks()

    def capture_begin(self, pool: tuple[int, int] | None = None, capture_error_mode: str = "global") -> None:
        """From now on this thread's ops, and those of its backward passes, are captured and do not run."""
        check_error_mode(capture_error_mode)
        super().capture_begin()
        try:
            self._announce("capture_start")
        except BaseException:
            self.reset()
            raise

    def capture_end(self) -> None:
        super().capture_end()
        self._announce("capture_end")

    def replay(self) -> None:
        self._announce("replay_start")
        try:
            super().replay()
        finally:
            self._announce("replay_end")

    def _announce(self, event: str) -> None:
        OF_ALL_GRAPHS.run(event, self)
        self._hooks.run(event, self)

    def register_capture_start_hook(self, hook: Hook) -> RemovableHandle:
        return self._hooks.add("capture_start", hook)

    def register_capture_end_hook(self, hook: Hook) -> RemovableHandle:
        return self._hooks.add("capture_end", hook)

    def register_replay_start_hook(self, hook: Hook) -> RemovableHandle:
        return self._hooks.add("replay_start", hook)

    def register_replay_end_hook(self, hook: Hook) -> RemovableHandle:
        return self._hooks.add("replay_end", hook)

    def register_generator_state(self, generator: torch.Generator) -> None:
        """Only checks the generator, since a capture follows every one that it draws from."""
        if generator.device.type != "tpu":
            raise RuntimeError(f"a graph cannot follow a generator on {generator.device}; use torch.Generator('tpu')")

    def enable_debug_mode(self) -> None:
        """Changes nothing, since a graph can always be dumped."""

    def debug_dump(self, debug_path: str | os.PathLike[str], /) -> None:
        """Writes the graph's StableHLO to the file."""
        super().debug_dump(os.fspath(debug_path))


class graph(contextlib.AbstractContextManager[None]):  # noqa: N801 (torch.cuda's name)
    """Captures a `with` block into a `TPUGraph` or a `torch.accelerator.Graph`. An exception leaves the graph empty."""

    def __init__(
        self,
        cuda_graph: Any,
        pool: tuple[int, int] | None = None,
        stream: torch.Stream | None = None,
        capture_error_mode: str = "global",
        enable_annotations: bool = False,
        annotation_config: dict[str, Any] | None = None,
        check_input_liveness: bool = False,
    ) -> None:
        # None of the last three is needed: a graph keeps the labels of named_scope, and keeps its inputs alive.
        self._graph, self._stream = cuda_graph, stream
        self._arguments = (pool, capture_error_mode) if isinstance(cuda_graph, TPUGraph) else ()
        self._entered = contextlib.ExitStack()

    def __enter__(self) -> None:
        with contextlib.ExitStack() as entered:
            entered.enter_context(streams.stream(self._stream))
            self._graph.capture_begin(*self._arguments)
            self._entered = entered.pop_all()

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        with self._entered:
            if kind is None:
                self._graph.capture_end()
            else:
                self._graph.reset()
