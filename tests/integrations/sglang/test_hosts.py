"""Tensor parallelism over two hosts, until the second is lost."""

import sys
from pathlib import Path

import httpx
import pytest

from tests.integrations.hosts import ADDRESSES, PORT, two_hosts
from tests.integrations.sglang.servers import Server
from tests.integrations.vllm.models import greedy, random_prompts, save_tiny

LONGEST = 4096
# SGLang's own watchdog takes five minutes.
SECONDS_TO_FAIL = 120
FLAGS = (
    "--dtype=float32",
    "--skip-tokenizer-init",
    "--max-running-requests=8",
    "--chunked-prefill-size=32",
    "--skip-server-warmup",
    "--host=127.0.0.1",
    f"--port={PORT}",
    "--tp-size=2",
    "--nnodes=2",
    f"--dist-init-addr={ADDRESSES[0]}:29500",
)


@pytest.mark.parametrize(
    "lose", [lambda host: host.kill("sglang::scheduler"), lambda host: host.cut_off()], ids=["killed", "cut off"]
)
def test_two_hosts_answer_until_one_is_lost(tmp_path, lose):
    model, prompts = save_tiny(tmp_path, max_position_embeddings=LONGEST), random_prompts(1, 5, 16, 17, 33, 100)
    with two_hosts(tmp_path) as hosts:
        for rank, host in enumerate(hosts):
            command = [Path(sys.prefix, "bin/sglang"), "serve", tmp_path, *FLAGS, f"--node-rank={rank}"]
            host.start(command, {"SGLANG_HOST_IP": host.address})
        server = Server(hosts[0].url())
        with server.http:
            hosts.wait_for(server.is_listening)
            server.warm = server.device_stats()
            assert server.tokens(prompts, 12) == [greedy(model, prompt, 12) for prompt in prompts]
            server.assert_warm()

            sampling = {"max_new_tokens": LONGEST - 16, "ignore_eos": True}
            request = {"input_ids": [5], "sampling_params": sampling, "stream": True}
            with server.http.stream("POST", "/generate", json=request, timeout=SECONDS_TO_FAIL) as reply:
                next(lines := reply.iter_lines())
                lose(hosts[1])
                # SGLang ends its server when a scheduler dies, which cuts the answer short of its last chunk.
                with pytest.raises(httpx.RemoteProtocolError):
                    list(lines)
        hosts.wait_for_end(SECONDS_TO_FAIL)
