"""Mixtures of experts, latent attention, sinks and float8 caches, in small models with random weights."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file
from vllm import EngineArgs

from benchmarks.vllm_server import serve
from systolic.integrations._steps import unpad_weights
from tests.integrations.steps import CACHED_TOKENS, MANY_EXPERTS, assert_lean_for_an_h100
from tests.integrations.vllm.engines import complete, engine
from tests.integrations.vllm.models import MIXTURES, assert_greedy, logprobs, random_prompts, round_cache, save_mixture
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


def test_only_the_latents_are_cached_and_bfloat16_stays_close(tmp_path):
    model, (prompt,) = save_mixture(tmp_path, "deepseek_v3"), random_prompts(60)
    with engine(
        tmp_path, compilation_config=ONE_SIZE, dtype="bfloat16", kv_cache_memory_bytes=100 * 2 * 16 * 40 * 2
    ) as llm:
        assert [cache.shape for cache in paged_model_of(llm).caches] == [(100, 16, 1, 32 + 8)] * 2
        (output,) = complete(llm, [prompt], 1, [{"prompt_logprobs": 0}])
    scores = [row[token].logprob for row, token in zip(output.prompt_logprobs[1:], prompt[1:], strict=True)]
    errors = (torch.tensor(scores) - logprobs(model, prompt)[range(59), prompt[1:]]).abs()
    # Rounding sends a few tokens to other experts. A wrong layer would be off by about 1.
    assert errors.median() < 0.1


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


@pytest.mark.parametrize(("kind", "cache"), [("deepseek_v3", "auto"), ("gpt_oss", "fp8")])
def test_the_step_for_an_h100(tmp_path, kind, cache):
    save_mixture(tmp_path, kind, **MANY_EXPERTS[kind])
    options = {"dtype": "bfloat16", "kv_cache_dtype": cache, "num_gpu_blocks_override": CACHED_TOKENS // 16}
    with engine(tmp_path, compilation_config=ONE_SIZE, **options) as llm:
        assert_lean_for_an_h100(paged_model_of(llm))


@pytest.mark.parametrize("kind", ["deepseek_v3", "gpt_oss"])
def test_new_weights_are_used_without_a_new_program(tmp_path, kind):
    """The router's bias and the sinks are kept outside their modules too."""
    model, other = save_mixture(tmp_path / "old", kind), save_mixture(tmp_path / "new", kind, seed=1)

    def some(weights):
        return {name: each for name, each in weights.items() if re.search(r"\.experts\.|correction_bias|sinks", name)}

    model.load_state_dict(some(other.state_dict()), strict=False)
    with engine(tmp_path / "old", compilation_config=ONE_SIZE) as llm:
        (served,) = llm.collective_rpc(lambda worker: worker.get_model())
        served.load_weights(some(load_file(tmp_path / "new" / "model.safetensors")).items())
        unpad_weights(served)
        assert_served(llm, model)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"kv_cache_dtype": "int8_per_token_head"}, "a KV cache of int8_per_token_head; give"),
        ({"moe_backend": "triton"}, "a choice of kernels for experts; leave out"),
    ],
)
def test_an_option_is_refused(tmp_path, options, cause):
    save_mixture(tmp_path, "mixtral")
    with pytest.raises(ValueError, match=cause):
        EngineArgs(str(tmp_path), skip_tokenizer_init=True, **options).create_engine_config()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"scoring_func": "sqrtsoftplus"}, "GroupedTopKRouter chooses experts"),
        ({"index_topk": 16, "index_head_dim": 128, "index_n_heads": 2}, "sparse"),
    ],
)
def test_a_model_that_it_would_get_wrong_is_refused(tmp_path, changes, cause):
    save_mixture(tmp_path, "deepseek_v3", **changes)
    with pytest.raises(ValueError, match=f"does not support .*{cause}"), engine(tmp_path):
        pass
