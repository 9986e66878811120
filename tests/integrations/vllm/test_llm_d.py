"""What llm-d asks of a model server, with a server that prefills and one that decodes.

The requests, the metrics and the events' fields are those of llm-d/llm-d-router at ebab687: `connector_nixlv2.go` of
pkg/sidecar/proxy, `factories.go` of its metrics extractor, and `zmq_subscriber.go` and `vllm_adapter.go` of
pkg/kvevents. The router itself is not run.
"""

import contextlib
import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import msgspec
import openai
import psutil
import pytest
import zmq
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.vllm_server import Server, serve
from tests.integrations import worker_checks
from tests.integrations.hosts import wait_until
from tests.integrations.vllm.engines import complete, metric, tokens_of, warm_engine
from tests.integrations.vllm.models import greedy, random_prompts, save_mixture, save_tiny
from tests.integrations.vllm.test_lora import save_adapter

PAGE, PAGE_COUNT, LEASE_SECONDS = 16, 64, 15
TOPIC = "kv@127.0.0.1:8000@tiny"
FOR_THE_PREFILL = {
    "do_remote_decode": True,
    "do_remote_prefill": False,
    **dict.fromkeys(["remote_engine_id", "remote_block_ids", "remote_host", "remote_port"]),
}


@contextlib.contextmanager
def serve_with_connector(folder, role, *flags, policy="fail", **settings):
    """Fails at the end if anything has compiled since the warm-up."""
    transfer = {"kv_connector": "SystolicConnector", "kv_role": role, "kv_port": 0, "kv_load_failure_policy": policy}
    common = (
        "--dtype=float32",
        "--skip-tokenizer-init",
        "--max-num-seqs=8",
        "--max-num-batched-tokens=64",
        f"--block-size={PAGE}",
        f"--num-gpu-blocks-override={PAGE_COUNT}",
        '--compilation-config={"compile_sizes": [16]}',
        f"--kv-transfer-config={json.dumps(transfer | {'kv_connector_extra_config': settings})}",
    )
    with serve(folder, *common, *flags) as server:
        warm = server.device_stats()
        yield server
        assert [rank["programs"] for rank in server.device_stats()] == [rank["programs"] for rank in warm]


@contextlib.contextmanager
def side_by_side(*servers):
    """Starts them at the same time."""
    with contextlib.ExitStack() as stack:
        with ThreadPoolExecutor() as starters:
            started = [starters.submit(stack.enter_context, server) for server in servers]
        yield [each.result() for each in started]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def prefill(server, prompt, **options):
    """The sidecar's first request. Returns the parameters for its second."""
    extra = {"kv_transfer_params": FOR_THE_PREFILL, **options}
    return server.client.completions.create(
        model=server.model, prompt=prompt, max_tokens=1, extra_body=extra
    ).kv_transfer_params


def decode(server, prompt, params, **options):
    return server.complete(prompt, 12, kv_transfer_params=params, **options).token_ids


def wait_for_free_pages(server, seconds=LEASE_SECONDS / 2):
    wait_until(lambda: server.metric("kv_cache_usage_perc") == 0, seconds, lambda: "pages are still held")


def samples_of(server, name):
    families = text_string_to_metric_families(httpx.get(f"{server.url}/metrics", timeout=60).text)
    return [sample for family in families for sample in family.samples if sample.name == name]


def whole_pages(prompt):
    return (len(prompt) - 1) // PAGE * PAGE


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("model")


@pytest.fixture(scope="module")
def model(folder):
    return save_tiny(folder, max_position_embeddings=1000)


@pytest.fixture(scope="module")
def endpoints():
    return {name: f"tcp://127.0.0.1:{free_port()}" for name in ("endpoint", "replay_endpoint")}


@pytest.fixture(scope="module")
def subscriber(endpoints):
    """vLLM connects to an endpoint that has no `*`."""
    with zmq.Context() as context, context.socket(zmq.SUB) as listener:
        listener.rcvtimeo, listener.linger = 30_000, 0
        listener.subscribe("kv@")
        listener.bind(endpoints["endpoint"])
        yield listener


@pytest.fixture(scope="module")
def adapted(folder, model):
    return save_adapter(model, folder / "adapter", r=8, target_modules="all-linear")


@pytest.fixture(scope="module")
def servers(folder, adapted, endpoints, subscriber):
    lora = "--enable-lora", "--max-lora-rank=8", f"--lora-modules=adapted={folder / 'adapter'}"
    events = json.dumps({"enable_kv_cache_events": True, "publisher": "zmq", "topic": TOPIC, **endpoints})
    with side_by_side(
        serve_with_connector(folder, "kv_producer", *lora, kv_lease_duration=LEASE_SECONDS),
        serve_with_connector(
            folder, "kv_consumer", *lora, f"--kv-events-config={events}", prefill_networks=["127.0.0.1"]
        ),
    ) as started:
        yield started


def test_the_events_say_which_pages_the_cache_has(servers, subscriber, endpoints):
    (first, second), messages, pages = servers, [], {}

    def listen_until(condition):
        while not condition():
            messages.append(subscriber.recv_multipart())
            for event in msgspec.msgpack.decode(messages[-1][2])[1]:
                if event["type"] == "BlockStored":
                    assert event["block_size"] == PAGE
                    parent = event["parent_block_hash"]
                    tokens = (() if parent is None else pages[parent]) + tuple(event["token_ids"])
                    for index, page in enumerate(reversed(event["block_hashes"])):
                        pages[page] = tokens[: len(tokens) - index * PAGE]
                elif event["type"] == "BlockRemoved":
                    for page in event["block_hashes"]:
                        del pages[page]
                else:
                    assert event["type"] == "AllBlocksCleared"
                    pages.clear()

    def cached_tokens(prompt):
        return max((len(each) for each in pages.values() if each == tuple(prompt[: len(each)])), default=0)

    # A socket that listens tells a publisher its topics only once it is used.
    assert not subscriber.poll(1000)
    computed, fetched, evicting = random_prompts(200, 200, 800, seed=1)
    second.complete(computed, 1)
    decode(second, fetched, prefill(first, fetched))
    listen_until(lambda: cached_tokens(computed) == cached_tokens(fetched) == 192)
    second.complete(evicting, 1)
    listen_until(lambda: cached_tokens(evicting) == 800)
    hits = second.metric("prefix_cache_hits_total")
    second.complete(fetched, 1)
    assert second.metric("prefix_cache_hits_total") - hits == cached_tokens(fetched)
    assert cached_tokens(computed) < 192

    httpx.post(f"{second.url}/reset_prefix_cache").raise_for_status()
    second.complete([5], 1)
    listen_until(lambda: not pages)
    assert [message[:2] for message in messages] == [
        [TOPIC.encode(), number.to_bytes(8, "big")] for number in range(len(messages))
    ]
    with zmq.Context() as context, context.socket(zmq.DEALER) as latecomer:
        latecomer.rcvtimeo, latecomer.linger = 30_000, 0
        latecomer.connect(endpoints["replay_endpoint"])
        latecomer.send_multipart([b"", bytes(8)])
        assert [latecomer.recv_multipart()[1:] for _ in messages] == messages


def test_the_metrics_follow_the_load(servers):
    server = servers[1]
    request = {"model": server.model, "prompt": [5], "max_tokens": 900, "extra_body": {"ignore_eos": True}}
    with server.client.completions.create(**request, n=11, stream=True):
        names = "num_requests_running", "num_requests_waiting"
        wait_until(lambda: list(map(server.metric, names)) == [8, 3], 30, lambda: list(map(server.metric, names)))
        assert 0 < server.metric("kv_cache_usage_perc") <= 1
    wait_for_free_pages(server)
    (sample,) = samples_of(server, "vllm:cache_config_info")
    assert (sample.labels["block_size"], sample.labels["num_gpu_blocks"]) == (str(PAGE), str(PAGE_COUNT))


def test_the_decoder_goes_on_from_the_fetched_pages(servers, model):
    check_transfers(*servers, model, random_prompts(1, 16, 17, 32, 33, 70, 150, 600, seed=2))


def test_an_adapter_has_pages_of_its_own_and_is_in_the_metrics(servers, model, adapted):
    prompts = random_prompts(48, 95, seed=12)
    check_transfers(*servers, model, prompts)
    check_transfers(*(Server("adapted", server.url) for server in servers), adapted, prompts)
    loaded = [sample.labels for sample in samples_of(servers[1], "vllm:lora_requests_info")]
    assert any((each["max_lora"], each["running_lora_adapters"]) == ("1", "adapted") for each in loaded)


def test_only_the_pages_that_the_decoder_lacks_are_fetched(servers, model):
    (first, second), (prompt,) = servers, random_prompts(100, seed=3)
    second.complete(prompt[:40], 1)
    for expected in (64, 0):
        before = second.metric("external_prefix_cache_hits_total")
        assert decode(second, prompt, prefill(first, prompt)) == greedy(model, prompt, 12)
        assert second.metric("external_prefix_cache_hits_total") - before == expected
        wait_for_free_pages(first)


def test_several_answers_share_one_ticket(servers, model):
    (first, second), (prompt,) = servers, random_prompts(100, seed=4)
    extra = {"kv_transfer_params": prefill(first, prompt), "return_token_ids": True, "top_k": 1, "ignore_eos": True}
    answer = second.client.completions.create(model=second.model, prompt=prompt, n=3, extra_body=extra)
    assert [choice.token_ids for choice in answer.choices] == [greedy(model, prompt, 16)] * 3
    wait_for_free_pages(first)


def test_pages_are_freed_if_no_decoder_comes_and_a_late_one_fails(servers, model):
    (first, second), (prompt,) = servers, random_prompts(100, seed=5)
    params, start = prefill(first, prompt), time.monotonic()
    assert first.metric("kv_cache_usage_perc") > 0
    wait_for_free_pages(first, 3 * LEASE_SECONDS)
    assert time.monotonic() - start > LEASE_SECONDS - 2
    with pytest.raises(openai.InternalServerError):
        decode(second, prompt, params)
    assert decode(second, prompt, None) == greedy(model, prompt, 12)


def test_a_refused_request_frees_its_pages(servers):
    (first, second), (prompt,) = servers, random_prompts(100, seed=6)
    with pytest.raises(openai.BadRequestError):
        second.complete(prompt, 5000, kv_transfer_params=prefill(first, prompt))
    wait_for_free_pages(first)


def test_the_pages_of_another_prompt_are_never_used(servers, model):
    (first, second), (prompt, other) = servers, random_prompts(100, 100, seed=7)
    mixed = prefill(first, prompt) | {"remote_ticket": (params := prefill(first, other))["remote_ticket"]}
    with pytest.raises(openai.InternalServerError):
        decode(second, prompt, mixed)
    assert decode(second, prompt, params) == greedy(model, prompt, 12)
    wait_for_free_pages(first, 3 * LEASE_SECONDS)


def test_the_decoder_connects_only_to_the_prefill_networks(servers, model):
    (first, second), (prompt,) = servers, random_prompts(100, seed=8)
    params = prefill(first, prompt)
    with socket.create_server(("127.0.0.2", 0)) as outsider:
        for workers in ([[outsider.getsockname()]], [[]], [], "none"):
            with pytest.raises(openai.InternalServerError):
                decode(second, prompt, params | {"remote_workers": workers})
        outsider.setblocking(False)
        with pytest.raises(BlockingIOError):
            outsider.accept()
    with pytest.raises(openai.BadRequestError, match="kv_transfer_params"):
        second.complete(prompt, 1, vllm_xargs={"kv_transfer_params": "text"})
    assert decode(second, prompt, None) == greedy(model, prompt, 12)
    wait_for_free_pages(first, 3 * LEASE_SECONDS)


@pytest.mark.parametrize(
    ("seed", "spoil"),
    [(10, lambda data: data[:-1]), (11, lambda data: data[:-1] + bytes([data[-1] ^ 1]))],
    ids=["cut", "damaged"],
)
def test_pages_that_are_cut_short_or_damaged_are_never_used(servers, model, seed, spoil):
    (first, second), (prompt,) = servers, random_prompts(100, seed=seed)
    params = prefill(first, prompt)
    with through_a_bad_link(params, spoil) as rerouted, pytest.raises(openai.InternalServerError):
        decode(second, prompt, rerouted)
    assert decode(second, prompt, params) == greedy(model, prompt, 12)


def test_the_prefill_server_listens_on_loopback_and_outlives_other_callers(servers, model):
    (first, second), (prompt,) = servers, random_prompts(100, seed=9)
    params = prefill(first, prompt)
    ((address,),) = params["remote_workers"]
    listeners = [each.laddr for each in psutil.net_connections() if each.status == psutil.CONN_LISTEN]
    assert [each.ip for each in listeners if each.port == address[1]] == ["127.0.0.1"]
    for text in (b"", b"GET / HTTP/1.1\r\n\r\n", b'{"type": "Fetch"}\n'):
        with socket.create_connection(address) as caller:
            caller.sendall(text)
    assert decode(second, prompt, params) == greedy(model, prompt, 12)


@contextlib.contextmanager
def through_a_bad_link(params, spoil):
    """Parameters that lead to a relay, which spoils one reply."""

    def relay():
        with listener.accept()[0] as decoder, socket.create_connection(params["remote_workers"][0][0]) as worker:
            worker.sendall(decoder.makefile("rb").readline())
            decoder.sendall(spoil(worker.makefile("rb").read()))

    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as threads:
        listener.settimeout(30)
        relayed = threads.submit(relay)
        yield params | {"remote_workers": [[listener.getsockname()]]}
        relayed.result()


def check_transfers(first, second, model, prompts):
    before = second.metric("external_prefix_cache_hits_total")
    with ThreadPoolExecutor(4) as sidecars:
        answers = list(sidecars.map(lambda prompt: decode(second, prompt, prefill(first, prompt)), prompts))
    assert answers == [greedy(model, prompt, 12) for prompt in prompts]
    assert second.metric("external_prefix_cache_hits_total") - before == sum(map(whole_pages, prompts))
    wait_for_free_pages(first)


def test_servers_that_divide_the_model_differently(tmp_path):
    """Each is both roles in turn. The window is shorter than the prompts, so vLLM would free their early pages."""
    model = save_tiny(tmp_path, "mistral", sliding_window=24)
    with side_by_side(
        serve_with_connector(tmp_path, "kv_both", "--pipeline-parallel-size=2"),
        serve_with_connector(tmp_path, "kv_both", "--tensor-parallel-size=2"),
    ) as (by_layers, by_heads):
        check_transfers(by_layers, by_heads, model, random_prompts(17, 48, 95, 150, seed=1))
        check_transfers(by_heads, by_layers, model, random_prompts(17, 48, 95, 150, seed=2))


def test_latents_in_float8_are_moved_by_programs_that_copy_no_cache(tmp_path):
    """One engine has both roles. Without a prefix cache, it has to fetch from itself."""
    save_mixture(tmp_path, "deepseek_v3")
    address = {"kv_port": free_port(), "kv_connector_extra_config": {"host": "127.0.0.3"}}
    transfer = {"kv_connector": "SystolicConnector", "kv_role": "kv_both", **address}
    options = {
        "kv_cache_dtype": "fp8",
        "enable_prefix_caching": False,
        "num_gpu_blocks_override": 41,
        "disable_log_stats": False,
    }
    prompts = random_prompts(70)
    with warm_engine(tmp_path, kv_transfer_config=transfer, **options) as llm:
        (first,) = complete(llm, prompts, 1, [{"extra_args": {"kv_transfer_params": FOR_THE_PREFILL}}])
        assert first.kv_transfer_params["remote_workers"] == [[("127.0.0.3", address["kv_port"])]]
        moved = complete(llm, prompts, 12, [{"extra_args": {"kv_transfer_params": first.kv_transfer_params}}])
        assert tokens_of(moved) == tokens_of(complete(llm, prompts, 12))
        assert metric(llm, "external_prefix_cache_hits") == 64
        # Programs of two sizes read pages, two write them, and one is the step.
        assert llm.collective_rpc(worker_checks.Checks.donated_shares) == [[0, 0, 1, 1, 1]]


def test_a_decoder_may_compute_what_it_cannot_fetch(tmp_path):
    """The models have the same shapes, and other weights."""
    old = save_tiny(tmp_path / "old")
    old.model.embed_tokens.weight.data.neg_()
    old.save_pretrained(tmp_path / "old")
    model, (prompt, other, last) = save_tiny(tmp_path / "new"), random_prompts(100, 100, 100)
    with side_by_side(
        serve_with_connector(tmp_path / "old", "kv_producer"),
        serve_with_connector(tmp_path / "new", "kv_consumer", policy="recompute"),
    ) as (first, second):
        assert decode(second, prompt, prefill(first, prompt)) == greedy(model, prompt, 12)
        wait_for_free_pages(first)
        gone = prefill(first, other) | {"remote_workers": [[["127.0.0.1", free_port()]]]}
        assert decode(second, other, gone) == greedy(model, other, 12)
        with socket.create_server(("127.0.0.1", 0)) as silent:
            unanswered = prefill(first, last) | {"remote_workers": [[silent.getsockname()]]}
            assert decode(second, last, unanswered) == greedy(model, last, 12)
