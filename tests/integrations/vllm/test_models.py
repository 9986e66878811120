"""Mixtures of experts, latent attention, sinks and float8 caches, in small models with random weights."""

import json

import pytest
import torch

from benchmarks.vllm_server import serve
from tests.integrations.vllm.engines import complete, engine
from tests.integrations.vllm.models import MIXTURES, assert_greedy, random_prompts, round_cache, save_mixture
from tests.support import counted

ONE_SIZE = {"compile_sizes": [16]}


def assert_served(llm, model, tolerance=1e-3):
    prompts = random_prompts(2, 20, 75)
    with counted() as growth:
        outputs = complete(llm, prompts, 12, [{"logprobs": 0}] * 3)
    assert (growth["programs"], growth["fallbacks"]) == (0, 0)
    for prompt, output in zip(prompts, outputs, strict=True):
        tokens, rows = list(output.outputs[0].token_ids), output.outputs[0].logprobs
        scores = [row[token].logprob for row, token in zip(rows, tokens, strict=True)]
        assert_greedy(model, prompt, tokens, scores, tolerance)


def paged_model_of(llm):
    return llm.collective_rpc(lambda worker: worker.runner.model)[0]


@pytest.mark.parametrize("kind", MIXTURES)
def test_mixture(tmp_path, kind):
    model = save_mixture(tmp_path, kind)
    with engine(tmp_path, compilation_config=ONE_SIZE) as llm:
        assert_served(llm, model)


@pytest.mark.parametrize(
    ("kind", "cache", "dtype"),
    [("mixtral", "fp8", torch.float8_e4m3fn), ("deepseek_v3", "fp8_e5m2", torch.float8_e5m2)],
)
def test_a_float8_cache(tmp_path, kind, cache, dtype):
    model = save_mixture(tmp_path, kind)
    round_cache(model, dtype)
    with engine(tmp_path, compilation_config=ONE_SIZE, kv_cache_dtype=cache) as llm:
        assert {each.dtype for each in paged_model_of(llm).caches} == {dtype}
        assert_served(llm, model)


@pytest.mark.parametrize(("kind", "by_expert"), [("deepseek_v3", True), ("qwen3_moe", True), ("gpt_oss", False)])
def test_two_processes(tmp_path, kind, by_expert):
    model, prompts = save_mixture(tmp_path, kind), random_prompts(2, 40)
    flags = [
        "--dtype=float32",
        "--skip-tokenizer-init",
        "--max-num-seqs=8",
        f"--compilation-config={json.dumps(ONE_SIZE)}",
    ]
    with serve(tmp_path, *flags, "--tensor-parallel-size=2", *["--enable-expert-parallel"] * by_expert) as server:
        warm = server.device_stats()
        answers = [server.complete(prompt, 12, logprobs=0, return_tokens_as_token_ids=True) for prompt in prompts]
        assert [rank["programs"] for rank in server.device_stats()] == [rank["programs"] for rank in warm]
    for prompt, answer in zip(prompts, answers, strict=True):
        assert_greedy(model, prompt, answer.token_ids, answer.logprobs.token_logprobs)
