"""Other architectures, a cache that runs out, and what is refused."""

import pytest
from vllm import EngineArgs
from vllm.distributed import model_parallel_is_initialized

from tests.integrations.vllm.engines import complete, engine, metric, tokens_of
from tests.integrations.vllm.models import TINY_VOCABULARY, greedy, logprobs, random_prompts, save_tiny
from tests.support import run_python

ARCHITECTURES = {
    "gemma2": {"sliding_window": 12, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 20},
    # Heads of two sizes, and layers that share caches.
    "gemma4_text": {
        "num_hidden_layers": 4,
        "global_head_dim": 32,
        "sliding_window": 12,
        "num_kv_shared_layers": 2,
        "vocab_size_per_layer_input": TINY_VOCABULARY,
        "hidden_size_per_layer_input": 16,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
    },
    "gpt2": {"num_key_value_heads": 4},
    "mistral": {"sliding_window": 12},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {"head_dim": 32},
}


def assert_prompt_scored(model, output):
    prompt = output.prompt_token_ids
    scores = [row[token].logprob for row, token in zip(output.prompt_logprobs[1:], prompt[1:], strict=True)]
    assert scores == pytest.approx(logprobs(model, prompt)[range(len(scores)), prompt[1:]].tolist(), abs=1e-3)


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_architecture(tmp_path, kind):
    model, prompts = save_tiny(tmp_path, kind, **ARCHITECTURES[kind]), random_prompts(2, 20, 75)
    with engine(tmp_path) as llm:
        outputs = complete(llm, prompts, 24, [{"prompt_logprobs": 0}] * 3)
    assert tokens_of(outputs) == [greedy(model, prompt, 24) for prompt in prompts]
    assert_prompt_scored(model, outputs[-1])


def test_preempted_requests_resume(tmp_path):
    model, prompts = save_tiny(tmp_path), random_prompts(30, 3, 45, 17, 60, 9, 33, 50, 21, 40)
    with engine(tmp_path, max_model_len=128, num_gpu_blocks_override=12, disable_log_stats=False) as llm:
        outputs = complete(llm, prompts, 40, [{}, {"prompt_logprobs": 0}] * 5)
        assert metric(llm, "num_preemptions") > 0
    assert tokens_of(outputs) == [greedy(model, prompt, 40) for prompt in prompts]
    for output in outputs[1::2]:
        assert_prompt_scored(model, output)


def test_a_step_of_several_launches_with_shared_prefixes(tmp_path):
    model, (prefix, *endings) = save_tiny(tmp_path), random_prompts(50, *range(1, 13))
    prompts, sizes = [prefix + ending for ending in endings], {"compile_sizes": [4, 24]}
    with engine(tmp_path, max_num_seqs=12, max_num_batched_tokens=256, compilation_config=sizes) as llm:
        outputs = complete(llm, prompts, 6)
    assert outputs[1].num_cached_tokens == 48
    assert tokens_of(outputs) == [greedy(model, prompt, 6) for prompt in prompts]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"enable_lora": True, "fully_sharded_loras": True}, "fully sharded LoRA; leave out"),
        ({"enable_lora": True, "pipeline_parallel_size": 2}, "LoRA in a pipeline; use"),
        ({"enable_lora": True, "runner": "pooling"}, "LoRA for pooling models; merge"),
        ({"kv_cache_dtype": "int8_per_token_head"}, "a KV cache of int8"),
        ({"speculative_config": {"method": "ngram_gpu", "num_speculative_tokens": 2}}, "speculation by ngram_gpu"),
        ({"cpu_offload_gb": 1}, "offloading weights"),
        ({"enable_prompt_embeds": True}, "embeddings as prompts"),
        ({"enable_batch_sharded_sampling": True, "tensor_parallel_size": 2}, "sampling divided"),
        ({"enable_dbo": True}, "overlapping microbatches"),
    ],
    ids=lambda each: next(iter(each)) if isinstance(each, dict) else "",
)
def test_a_missing_feature_is_refused(tmp_path, options, cause):
    save_tiny(tmp_path)
    with pytest.raises(ValueError, match=f"does not support {cause}"):
        EngineArgs(str(tmp_path), skip_tokenizer_init=True, **options).create_engine_config()


@pytest.mark.parametrize(("kind", "cause"), [("bloom", "attention with alibi")])
def test_a_model_that_it_would_get_wrong_is_refused(tmp_path, kind, cause):
    save_tiny(tmp_path, kind)
    with pytest.raises(ValueError, match=f"does not support {cause}"), engine(tmp_path):
        pass
    # An engine with experts could not start beside these groups.
    assert not model_parallel_is_initialized()


def test_the_plugin_stands_aside_when_the_device_is_off():
    code = "from vllm.platforms import current_platform; assert not current_platform.is_out_of_tree()"
    run_python(code, {"TORCH_TPU_PLATFORM": "off"})
