"""The connector's part in vLLM's scheduler: it decides which pages are held, fetched and released."""

import collections
import concurrent.futures
import contextlib
import dataclasses
import hashlib
import itertools
import json
import secrets
from typing import Any, NamedTuple

import msgspec
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, KVConnectorMetadata
from vllm.v1.request import RequestStatus

from systolic.integrations.vllm.kv_transfer import messages
from systolic.integrations.vllm.kv_transfer.messages import Offer, Release, Ticket
from systolic.integrations.vllm.kv_transfer.settings import Settings


class Hold(NamedTuple):
    name: str
    ticket: Ticket
    prompt: str
    pages: list[int]


class Load(NamedTuple):
    name: str
    params: dict[str, Any]
    prompt: str
    first_page: int
    """Its place within the prompt. The earlier pages are in this server's prefix cache."""
    pages: list[int]


@dataclasses.dataclass
class Orders(KVConnectorMetadata):
    """What the workers are told with a step."""

    holds: list[Hold] = dataclasses.field(default_factory=list)
    loads: list[Load] = dataclasses.field(default_factory=list)


class SystolicConnector(KVConnectorBase_V1):
    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._settings, self._page_size = Settings.of(vllm_config), vllm_config.cache_config.block_size
        self._orders, self._ticket_numbers = Orders(), itertools.count(1)
        self._workers: list[list[tuple[str, int]]] = []
        # Both have the `kv_transfer_params` of requests.
        self._unfetched: dict[str, dict[str, Any]] = {}
        self._fetching: dict[str, dict[str, Any]] = {}
        # A request for several answers is several requests here, all with the same ticket.
        self._users: collections.Counter[str] = collections.Counter()
        self._threads = concurrent.futures.ThreadPoolExecutor(thread_name_prefix="systolic KV release")

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[tuple[int, int], tuple[str, int]]) -> None:
        stages = itertools.groupby(sorted(metadata), key=lambda place: place[0])
        self._workers = [[metadata[place] for place in places] for _, places in stages]

    def on_new_request(self, request: Any) -> None:
        params = request.kv_transfer_params or {}
        if params.get("do_remote_prefill") and self._kv_transfer_config.is_kv_consumer:
            self._unfetched[request.request_id] = params
            self._users[_ticket_text(params)] += 1

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> tuple[int, bool]:
        params = self._unfetched.get(request.request_id)
        # A request with several prompts has the parameters of one. The others are computed here.
        if params is None or params.get("remote_prompt") != _digest(request):
            return 0, False
        count = max(self._movable_pages(request) * self._page_size - num_computed_tokens, 0)
        return count, count > 0

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        name = request.request_id
        if not num_external_tokens:
            self._release(self._unfetched.pop(name, None))
            return
        (pages,), stop = blocks.get_block_ids(), self._movable_pages(request)
        start = stop - num_external_tokens // self._page_size
        params = self._fetching[name] = self._unfetched.pop(name)
        self._orders.loads.append(Load(name, params, params["remote_prompt"], start, pages[start:stop]))

    def build_connector_meta(self, scheduler_output: Any) -> Orders:
        orders, self._orders = self._orders, Orders()
        return orders

    def update_connector_output(self, connector_output: Any) -> None:
        for name in connector_output.finished_recving or ():
            self._release(self._fetching.pop(name))

    def request_finished(self, request: Any, block_ids: list[int]) -> tuple[bool, dict[str, Any] | None]:
        """Whether its pages are held, and the parameters for its decoder."""
        self._release(self._unfetched.pop(request.request_id, None))
        count = self._movable_pages(request)
        is_answered = request.status in (RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_STOPPED)
        if not ((request.kv_transfer_params or {}).get("do_remote_decode") and self._workers and is_answered and count):
            return False, None
        ticket = Ticket(next(self._ticket_numbers), secrets.token_hex(16))
        hold = Hold(request.request_id, ticket, _digest(request), block_ids[:count])
        self._orders.holds.append(hold)
        offer = msgspec.to_builtins(Offer(ticket, self._workers))
        return True, {"do_remote_prefill": True, "do_remote_decode": False, "remote_prompt": hold.prompt, **offer}

    def shutdown(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _movable_pages(self, request: Any) -> int:
        return int((request.num_prompt_tokens - 1) // self._page_size)

    def _release(self, params: dict[str, Any] | None) -> None:
        if params is None:
            return
        self._users -= collections.Counter([_ticket_text(params)])
        if _ticket_text(params) not in self._users:
            with contextlib.suppress(*messages.FAILURES):
                offer = Offer.read(params, self._settings)
                for address in itertools.chain(*offer.remote_workers):
                    self._threads.submit(_send_release, address, offer.remote_ticket)

    def _not_in_the_scheduler(self, *_arguments: object, **_keywords: object) -> None:
        raise NotImplementedError("The workers move pages between steps, and not from within a layer")

    start_load_kv = wait_for_layer_load = save_kv_layer = wait_for_save = _not_in_the_scheduler


def _send_release(address: tuple[str, int], ticket: Ticket) -> None:
    """If it fails, the lease frees the pages."""
    with contextlib.suppress(OSError), messages.connect(address) as stream:
        messages.send(stream, Release(ticket))


def _ticket_text(params: dict[str, Any]) -> str:
    return repr(params.get("remote_ticket"))


def _digest(request: Any) -> str:
    """Of all in a request that decides what its pages hold, or who may share them."""
    adapter = request.lora_request and request.lora_request.lora_name
    facts = [list(request.prompt_token_ids), adapter, request.cache_salt]
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()
