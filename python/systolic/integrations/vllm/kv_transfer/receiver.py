"""A decode server's worker, which fetches its layers and heads of a prompt's pages.

Threads do the talking. Only the worker's own thread writes a page, and only once all of a request's have arrived.
"""

import concurrent.futures
from collections.abc import Iterator, Sequence

from vllm.logger import init_logger

from systolic.integrations.vllm.kv_transfer import messages
from systolic.integrations.vllm.kv_transfer.connector import Load
from systolic.integrations.vllm.kv_transfer.messages import Fetch, Offer, Reply
from systolic.integrations.vllm.kv_transfer.pages import Layers, Pages
from systolic.integrations.vllm.kv_transfer.settings import Settings

logger = init_logger("vllm.systolic")


class Receiver:
    def __init__(self, pages: Pages, settings: Settings, most_requests: int) -> None:
        self._pages, self._settings = pages, settings
        # With a thread for each request, a prefill server that has gone silent delays no other's.
        self._threads = concurrent.futures.ThreadPoolExecutor(most_requests, "systolic KV fetch")
        self._fetches: dict[concurrent.futures.Future[Layers], Load] = {}

    def step(self, loads: Sequence[Load]) -> tuple[set[str], set[str]]:
        """Returns the requests whose transfer has ended, and those of them whose transfer has failed."""
        self._fetches |= {self._threads.submit(self._fetch, load): load for load in loads}
        ended, failed = set(), set()
        for fetch in [fetch for fetch in self._fetches if fetch.done()]:
            load = self._fetches.pop(fetch)
            ended.add(load.name)
            if error := fetch.exception():
                logger.error("The pages of %s could not be fetched: %s", load.name, error)
                failed.add(load.name)
            else:
                self._pages.write(load.pages, fetch.result())
        return ended, failed

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _fetch(self, load: Load) -> Layers:
        offer, own = Offer.read(load.params, self._settings), self._pages.heads
        layers = {name: self._pages.blank(name, len(load.pages), len(own)) for name in self._pages.layers}
        missing = {(name, head) for name in layers for head in own}
        for address, heads in self._sources(offer):
            for name, tensors in self._fetch_from(address, offer, load, heads).items():
                for whole, part in zip(layers[name], tensors, strict=True):
                    whole[:, :, heads.start - own.start : heads.stop - own.start] = part
                missing -= {(name, head) for head in heads}
        if missing:
            raise ValueError(f"no worker of the prefill server has {min(missing)[0]}")
        return layers

    def _sources(self, offer: Offer) -> Iterator[tuple[tuple[str, int], range]]:
        """The workers to ask, each with the heads to ask it for."""
        own = self._pages.heads
        for stage in offer.remote_workers:
            start = own.start
            for rank, address in enumerate(stage):
                theirs = self._pages.heads_of(rank, len(stage))
                if start in theirs and start in own:
                    stop = min(theirs.stop, own.stop)
                    yield address, range(start, stop)
                    start = stop

    def _fetch_from(self, address: tuple[str, int], offer: Offer, load: Load, heads: range) -> Layers:
        pages, model = (load.first_page, load.first_page + len(load.pages)), self._pages.model_digest
        fetch = Fetch(offer.remote_ticket, model, load.prompt, pages, (heads.start, heads.stop), self._pages.layers)
        with messages.connect(address) as stream:
            messages.send(stream, fetch)
            reply = messages.receive(stream, Reply)
            if reply.error:
                raise ValueError(reply.error)
            layers = {name: self._pages.blank(name, len(load.pages), len(heads)) for name in reply.layers}
            messages.receive_tensors(stream, reply, [tensor for tensors in layers.values() for tensor in tensors])
        return layers
