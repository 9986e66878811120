"""vLLM's executor, for workers or replicas on several hosts."""

import math
import os
import threading
import time
from collections.abc import Callable
from typing import Any

from vllm.v1.executor.multiproc_executor import MultiprocExecutor

_POLL_MILLISECONDS = 200
_SECONDS_TO_END = 15


class Executor(MultiprocExecutor):
    def _post_init_executor(self) -> None:
        local = self.local_world_size
        self.response_mqs[local:] = map(_RemoteAnswers, self.response_mqs[local:])

    def register_failure_callback(self, callback: Callable[[], None]) -> None:
        """Only an engine with a process of its own does this."""

        def fail() -> None:
            callback()
            # The engines of a model with experts wait for each other, and one that does so never sees the failure.
            timer = threading.Timer(_SECONDS_TO_END, os._exit, [1])
            timer.daemon = True
            timer.start()

        super().register_failure_callback(fail)


class _RemoteAnswers:
    """vLLM's own queue would wait out its timeout for a worker on another host, even after the executor has failed."""

    def __init__(self, queue: Any) -> None:
        self._queue = queue

    def dequeue(self, timeout: float | None = None) -> Any:
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        while not self._queue.remote_socket.poll(_POLL_MILLISECONDS):
            if self._queue.shutting_down:
                raise RuntimeError("The workers have ended while one on another host had yet to answer")
            if time.monotonic() > deadline:
                raise TimeoutError
        return self._queue.dequeue()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._queue, name)
