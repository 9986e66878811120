"""Quantized checkpoints in vLLM's engine, against Transformers with the dequantized weights."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from vllm.lora.request import LoRARequest

from benchmarks.vllm_server import serve
from systolic.integrations._steps import padding
from tests.integrations import quantized
from tests.integrations.quantized import awq, compressed_tensors, fp8, gptq, save_quantized
from tests.integrations.vllm.engines import complete, engine, tokens_of
from tests.integrations.vllm.models import CHAT_MODEL, assert_greedy, greedy, random_prompts
from tests.integrations.vllm.test_lora import save_adapter

ONE_SIZE = {"compilation_config": {"compile_sizes": [8]}, "max_num_batched_tokens": 8, "max_model_len": 64}
PROMPTS = random_prompts(3, 21)


def stats(llm):
    return llm.collective_rpc("device_stats")[0]


def count_packed(llm):
    def count(worker):
        return sum(type(each).__name__ == "PackedWeight" for each in worker.get_model().modules())

    return llm.collective_rpc(count)[0]


def assert_serves(llm, model, prompts=PROMPTS):
    warm = stats(llm)["programs"]
    for prompt, output in zip(prompts, complete(llm, prompts, 8, [{"logprobs": 0}] * len(prompts)), strict=True):
        tokens, scores = list(output.outputs[0].token_ids), output.outputs[0].logprobs
        assert_greedy(model, prompt, tokens, [each[token].logprob for each, token in zip(scores, tokens, strict=True)])
    assert stats(llm)["programs"] == warm


@pytest.mark.parametrize(
    ("kind", "family", "name", "packed"),
    [
        pytest.param(quantized.mixed(), "qwen2", None, 8, id="compressed-tensors"),
        pytest.param(compressed_tensors("w4", k_proj=None), "llama", None, 6, id="part of a projection"),
        pytest.param(fp8(), "llama", None, 8, id="fp8"),
        pytest.param(fp8([128, 128]), "qwen3", None, 8, id="fp8 blocks"),
        pytest.param(awq(), "qwen2", "awq", 8, id="awq"),
        pytest.param(gptq(sym=False, desc_act=True), "llama", None, 8, id="gptq"),
        pytest.param(gptq(), "phi3", None, 8, id="fused in the checkpoint"),
        pytest.param(quantized.mixed(), "qwen3_moe", None, 8, id="experts"),
        pytest.param(quantized.unquantized(lambda weight: (1, weight.shape[1])), "mixtral", "fp8", 8, id="rounded"),
        pytest.param(quantized.unquantized(lambda _: (128, 128)), "llama", "fp8_per_block", 8, id="rounded in blocks"),
    ],
)
def test_each_format(tmp_path, kind, family, name, packed):
    changes = {"pad_token_id": 0} if family == "phi3" else {}
    model = save_quantized(tmp_path, kind, family, **changes)
    with engine(tmp_path, quantization=name, **ONE_SIZE) as llm:
        assert count_packed(llm) == packed
        assert_serves(llm, model)


def test_lora_on_packed_weights(tmp_path):
    base = save_quantized(tmp_path, awq())
    adapted = save_adapter(base, tmp_path / "adapter", r=8, target_modules="all-linear")
    adapters, prompt = [None, LoRARequest("adapter", 1, str(tmp_path / "adapter"))], PROMPTS[1]
    with engine(tmp_path, enable_lora=True, max_lora_rank=8, **ONE_SIZE) as llm:
        plain, changed = tokens_of(complete(llm, [prompt] * 2, 8, adapters=adapters))
    assert plain == greedy(base, prompt, 8) != changed == greedy(adapted, prompt, 8)


def test_a_step_unpacks_one_expert_at_a_time_and_has_the_scales_for_the_cache(tmp_path):
    model = quantized.save_many_experts(tmp_path)
    with engine(tmp_path, **ONE_SIZE) as llm:
        assert_serves(llm, model)
        ((paged, layers),) = llm.collective_rpc(lambda worker: (worker.runner.model, worker.get_model().model.layers))
        arguments = *map(torch.from_numpy, padding(8, (8, 4))), *paged.caches, *paged.weights
        quantized.check_step(paged.step, arguments, paged.caches)
        scales = [(each.self_attn.attn._k_scale.item(), each.self_attn.attn._v_scale.item()) for each in layers]
        assert scales == [(0.25, 0.5), (1.25, 1.5)]
        with pytest.raises(ValueError, match="start the server again"):
            llm.collective_rpc(lambda worker: worker.get_model().load_weights([]))


@pytest.mark.parametrize(
    ("kind", "family", "flags"),
    [
        pytest.param(quantized.mixed(), "qwen2", [], id="compressed-tensors"),
        pytest.param(fp8([128, 128]), "deepseek_v3", [], id="fp8 blocks"),
        pytest.param(gptq(sym=False, desc_act=True), "mixtral", ["--enable-expert-parallel"], id="gptq"),
    ],
)
def test_two_ranks(tmp_path, kind, family, flags):
    model = save_quantized(tmp_path, kind, family, **{"num_key_value_heads": 1} if family == "qwen2" else {})
    flags = [*flags, "--tensor-parallel-size=2", "--dtype=float32", "--skip-tokenizer-init", "--max-num-seqs=8"]
    sizes = "--max-num-batched-tokens=8", '--compilation-config={"compile_sizes": [8]}'
    with serve(tmp_path, *flags, *sizes) as server:
        warm = [rank["programs"] for rank in server.device_stats()]
        answer = server.complete(PROMPTS[1], 8, logprobs=0, return_tokens_as_token_ids=True)
        assert [rank["programs"] for rank in server.device_stats()] == warm
    assert_greedy(model, PROMPTS[1], answer.token_ids, answer.logprobs.token_logprobs)


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        (gptq(bits=2)[0], {}, "bits is 2; serve a copy in"),
        (awq()[0], {"load_format": "dummy"}, "--load-format dummy"),
        (None, {"quantization": "fp8", "quantization_config": {"ignore": ["a"]}}, "give --quantization alone"),
    ],
)
def test_refusals(tmp_path, config, options, message):
    save_quantized(tmp_path, (config, awq()[1]))
    with pytest.raises(ValueError, match=message), engine(tmp_path, **options):
        pass


def test_the_chat_model_in_4_bits(tmp_path):
    AutoModelForCausalLM.from_pretrained(CHAT_MODEL).save_pretrained(tmp_path)
    model = quantized.quantize(tmp_path, compressed_tensors("w4"))
    prompt = AutoTokenizer.from_pretrained(CHAT_MODEL).encode("The three largest cities in the world are")
    torch.tpu.reset_peak_memory_stats()
    before = torch.tpu.memory_allocated()
    with engine(tmp_path, **ONE_SIZE) as llm:
        assert_serves(llm, model, [prompt])
        found = stats(llm)
    embeddings = model.lm_head.weight.numel()
    layers = model.num_parameters() - embeddings
    # The host keeps the tied embedding twice, once in each order. A weight takes 4 bits, and its scale one more.
    rest = found["max_memory_allocated"] - before - found["kv_cache_bytes"] - 2 * 4 * embeddings
    assert 0.6 < rest / layers < 0.8
