"""Tensor parallelism over two processes. The chat model's nine heads cannot be halved, so this one is made up."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.vllm_server import serve
from tests.integrations.vllm.models import greedy, logprobs, random_prompts, save_tiny


def test_two_processes_give_the_same_outputs(tmp_path):
    model, prompts = save_tiny(tmp_path), random_prompts(1, 5, 16, 17, 33, 70, 100, 150)
    flags = "--dtype=float32", "--skip-tokenizer-init", "--max-num-seqs=8", "--max-num-batched-tokens=32"
    with serve(tmp_path, "--tensor-parallel-size=2", *flags) as server, ThreadPoolExecutor(8) as clients:
        warm = server.device_stats()
        answers = list(clients.map(lambda prompt: server.complete(prompt, 20).token_ids, prompts))
        # Had the ranks drawn different tokens, these scores would be those of no one sequence.
        drawn = server.complete(prompts[1], 20, temperature=1, logprobs=0, return_tokens_as_token_ids=True)
        last = server.device_stats()

    assert answers == [greedy(model, prompt, 20) for prompt in prompts]
    expected = logprobs(model, prompts[1] + drawn.token_ids[:-1])[-20:][range(20), drawn.token_ids]
    assert drawn.logprobs.token_logprobs == pytest.approx(expected.tolist(), abs=1e-3)
    assert [rank["programs"] for rank in last] == [rank["programs"] for rank in warm]
    assert len(last) == 2
