"""A prefill server's worker, which holds pages and sends them to whoever has their ticket.

Threads do the talking. Only the worker's own thread reads or frees a page, between two steps.
"""

import concurrent.futures
import contextlib
import queue
import socketserver
import threading
import time
from collections.abc import Sequence
from typing import NamedTuple

from vllm.logger import init_logger

from systolic.integrations._hosts import family_of
from systolic.integrations.vllm.kv_transfer import messages
from systolic.integrations.vllm.kv_transfer.connector import Hold
from systolic.integrations.vllm.kv_transfer.messages import Fetch, Release, Reply, Ticket
from systolic.integrations.vllm.kv_transfer.pages import Layers, Pages

logger = init_logger("vllm.systolic")

_GONE = "the prefill server does not hold those pages: their lease has ended, or they were fetched before"


class _Call(NamedTuple):
    message: Fetch | Release
    answer: "concurrent.futures.Future[Layers]"


class Sender:
    def __init__(self, pages: Pages, address: tuple[str, int], lease_seconds: float) -> None:
        self._pages, self._lease_seconds = pages, lease_seconds
        self._held: dict[Ticket, tuple[Hold, float]] = {}
        self._last_number = 0
        self._calls: queue.SimpleQueue[_Call] = queue.SimpleQueue()
        try:
            self._server = _Server(address, self)
        except OSError as error:
            raise OSError(
                f"The KV connector cannot listen at {address[0]}:{address[1]} ({error.strerror}). Give this host's "
                'address as "host" in kv_connector_extra_config, and a free "kv_port", or 0 for any'
            ) from None
        self.address = address[0], self._server.server_address[1]
        threading.Thread(target=self._server.serve_forever, name="systolic KV listener", daemon=True).start()

    def step(self, holds: Sequence[Hold]) -> set[str]:
        """Returns the requests whose pages are no longer needed. vLLM keeps stepping while any are held."""
        now, freed = time.monotonic(), set[str]()
        for hold in holds:
            self._held[hold.ticket], self._last_number = (hold, now + self._lease_seconds), hold.ticket.number
        for _ in range(self._calls.qsize()):
            message, answer = call = self._calls.get()
            if message.ticket.number > self._last_number and not answer.cancelled():
                # With several steps under way, a decoder can be quicker than the scheduler's news.
                self._calls.put(call)
            elif answer.set_running_or_notify_cancel():
                try:
                    answer.set_result(self._answer(message, freed))
                except _RefusedError as error:
                    answer.set_exception(error)
        for ticket, (hold, deadline) in list(self._held.items()):
            if deadline < now:
                logger.warning("No decoder took the pages of %s within their lease, so they are freed", hold.name)
                del self._held[ticket]
                freed.add(hold.name)
        return freed

    def call(self, message: Fetch | Release) -> Layers:
        """For another thread. It waits for the next step."""
        # A server that holds nothing takes no steps.
        if message.ticket.number <= self._last_number and message.ticket not in self._held:
            raise _RefusedError(_GONE)
        self._calls.put(call := _Call(message, concurrent.futures.Future()))
        try:
            return call.answer.result(messages.PATIENCE_SECONDS)
        finally:
            call.answer.cancel()

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()

    def _answer(self, message: Fetch | Release, freed: set[str]) -> Layers:
        if message.ticket not in self._held:
            raise _RefusedError(_GONE)
        hold, _ = self._held[message.ticket]
        if isinstance(message, Release):
            del self._held[message.ticket]
            freed.add(hold.name)
            return {}
        if message.model != self._pages.model_digest:
            raise _RefusedError("the servers differ in their model, its name, its dtypes or --block-size")
        if message.prompt != hold.prompt:
            raise _RefusedError("the pages are those of another prompt")
        (first, last), (low, high), own = message.pages, message.heads, self._pages.heads
        if not (first < last <= len(hold.pages) and own.start <= low < high <= own.stop):
            raise _RefusedError("this worker does not have those pages and heads")
        return {
            name: [tensor[:, :, low - own.start : high - own.start].contiguous() for tensor in tensors]
            for name, tensors in self._pages.read(hold.pages[first:last]).items()
            if name in message.layers
        }


class _RefusedError(Exception):
    """Its text goes to the decoder."""


class _Handler(socketserver.StreamRequestHandler):
    timeout = messages.PATIENCE_SECONDS
    disable_nagle_algorithm = True
    server: "_Server"

    def handle(self) -> None:
        # The decoder reports its own failure, and anyone else who connects is of no interest.
        with contextlib.suppress(*messages.FAILURES):
            message = messages.receive(self.rfile, Fetch | Release)
            try:
                messages.send_layers(self.wfile, self.server.sender.call(message))
            except _RefusedError as error:
                messages.send(self.wfile, Reply(error=str(error)))


class _Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    request_queue_size = 1024

    def __init__(self, address: tuple[str, int], sender: Sender) -> None:
        self.address_family, self.sender = family_of(address[0]), sender
        super().__init__(address, _Handler)
