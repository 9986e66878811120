"""One server on two hosts. Each test ends by losing a worker while requests are under way."""

import contextlib
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest

from benchmarks.vllm_server import Server
from tests.integrations import worker_checks
from tests.integrations.hosts import ADDRESSES, PORT, two_hosts
from tests.integrations.vllm.models import greedy, logprobs, random_prompts, save_tiny

LONGEST = 4096
# vLLM's own limit on a step is five minutes, and a replica has none.
SECONDS_TO_FAIL = 120
FLAGS = (
    "--dtype=float32",
    "--skip-tokenizer-init",
    "--max-num-seqs=8",
    worker_checks.FLAG,
    "--max-num-batched-tokens=48",
    '--compilation-config={"compile_sizes": [16]}',
)
AS_ONE = "--nnodes=2", f"--master-addr={ADDRESSES[0]}"
PROMPTS = random_prompts(1, 5, 16, 17, 33, 70, 100, 150)


@contextlib.contextmanager
def serve_on_two(folder, both, second=("--node-rank=1",)):
    with two_hosts(folder) as hosts:
        own_flags = ("--host=127.0.0.1", f"--port={PORT}"), ("--headless", *second)
        for host, flags in zip(hosts, own_flags, strict=True):
            command = [Path(sys.prefix, "bin/vllm"), "serve", folder, *FLAGS, *both, *flags]
            host.start(command, {"VLLM_HOST_IP": host.address, "VLLM_SERVER_DEV_MODE": "1", **worker_checks.VARIABLES})
        server = Server(str(folder), hosts[0].url())
        hosts.wait_for(server.is_ready)
        yield server, hosts


def check_answers(server, model, worker_count):
    warm = server.device_stats()
    with ThreadPoolExecutor(len(PROMPTS)) as clients:
        answers = list(clients.map(lambda prompt: server.complete(prompt, 20).token_ids, PROMPTS))
    assert answers == [greedy(model, prompt, 20) for prompt in PROMPTS]

    # Had the workers gone on with different tokens, these scores would be those of no one sequence.
    drawn = server.complete(PROMPTS[4], 20, temperature=1, logprobs=0, return_tokens_as_token_ids=True)
    expected = logprobs(model, PROMPTS[4] + drawn.token_ids[:-1])[-20:][range(20), drawn.token_ids]
    assert drawn.logprobs.token_logprobs == pytest.approx(expected.tolist(), abs=1e-3)

    last = server.device_stats()
    assert len(last) == worker_count
    for before, after in zip(warm, last, strict=True):
        assert (after["programs"], after["fallbacks"]) == (before["programs"], 0)
        assert after["launches"] > before["launches"]
        assert after["max_memory_allocated"] - after["memory_allocated"] < after["kv_cache_bytes"] / 2


def check_loss(server, hosts, lose):
    """A request that is under way, and one that comes too late, both fail. Then no process is left on either host."""
    client = server.client.with_options(timeout=SECONDS_TO_FAIL)
    request = {"model": server.model, "prompt": [5], "max_tokens": LONGEST - 1, "extra_body": {"ignore_eos": True}}

    def fails(finish):
        with pytest.raises(openai.APIError) as caught:
            finish()
        return not isinstance(caught.value, openai.APITimeoutError)

    with client.completions.create(**request, stream=True) as stream, ThreadPoolExecutor() as clients:
        next(stream)
        lose()
        late = clients.submit(fails, lambda: client.completions.create(**request))
        assert fails(lambda: list(stream)), hosts.logs()
        assert late.result(), hosts.logs()
    hosts.wait_for_end(SECONDS_TO_FAIL)


def test_tensor_parallelism_and_a_killed_worker(tmp_path):
    model = save_tiny(tmp_path, max_position_embeddings=LONGEST)
    with serve_on_two(tmp_path, [*AS_ONE, "--tensor-parallel-size=2"]) as (server, hosts):
        check_answers(server, model, 2)
        check_loss(server, hosts, lambda: hosts[1].kill("Worker_TP1"))


def test_a_pipeline_of_tensor_parallel_stages_and_a_cut_link(tmp_path):
    model = save_tiny(tmp_path, max_position_embeddings=LONGEST, num_hidden_layers=3, tie_word_embeddings=True)
    flags = [*AS_ONE, "--pipeline-parallel-size=2", "--tensor-parallel-size=2"]
    with serve_on_two(tmp_path, flags) as (server, hosts):
        check_answers(server, model, 4)
        assert worker_checks.call(server, "donated_shares") == [[1]] * 4
        check_loss(server, hosts, hosts[1].cut_off)
        assert "Lost rank" in hosts[0].log()
        assert "Lost the first worker" in hosts[1].log()


def test_a_pipeline_whose_first_stage_raises(tmp_path):
    """If that stage went on, the second would take its next step's results for this one's."""
    model = save_tiny(tmp_path, "mixtral", max_position_embeddings=LONGEST, num_local_experts=4)
    with serve_on_two(tmp_path, [*AS_ONE, "--pipeline-parallel-size=2"]) as (server, hosts):
        check_answers(server, model, 2)
        check_loss(server, hosts, lambda: worker_checks.call(server, "fail_once_on_rank_0"))
        assert "A step has failed" in hosts[0].log()


@pytest.mark.parametrize(
    ("kind", "sizes", "lose"),
    [
        ("llama", {}, lambda host: host.kill("EngineCore")),
        ("mixtral", {"num_local_experts": 4}, lambda host: host.cut_off()),
    ],
    ids=["dense and killed", "with experts and cut off"],
)
def test_replicas_and_the_loss_of_one(tmp_path, kind, sizes, lose):
    model = save_tiny(tmp_path, kind, max_position_embeddings=LONGEST, **sizes)
    flags = ["--data-parallel-size=2", "--data-parallel-size-local=1", f"--data-parallel-address={ADDRESSES[0]}"]
    with serve_on_two(tmp_path, flags, ["--data-parallel-start-rank=1"]) as (server, hosts):
        check_answers(server, model, 1)
        on_the_second = {"X-data-parallel-rank": "1"}
        server.client = server.client.with_options(default_headers=on_the_second)
        assert server.complete(PROMPTS[5], 20).token_ids == greedy(model, PROMPTS[5], 20)
        check_loss(server, hosts, lambda: lose(hosts[1]))
        assert "Lost replica 1" in hosts[0].log()
