"""Quantized checkpoints under `sglang serve`, against Transformers with the dequantized weights."""

import secrets

import pytest
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.plugins import load_plugins
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.integrations import quantized
from tests.integrations.quantized import awq, fp8, gptq, save_quantized
from tests.integrations.sglang.servers import serve
from tests.integrations.vllm.models import CHAT_MODEL, assert_greedy, random_prompts, save_tiny
from tests.support import run_python

SIZES = "--max-running-requests=8", "--max-total-tokens=256", "--chunked-prefill-size=8", "--context-length=64"
ADMIN_KEY = secrets.token_hex()
FLAGS = "--skip-tokenizer-init", "--dtype=float32", "--page-size=8", f"--admin-api-key={ADMIN_KEY}", *SIZES
PROMPTS = random_prompts(3, 21)


def assert_serves(server, model, prompts=PROMPTS):
    for prompt, reply in zip(prompts, server.generate(prompts, 8, return_logprob=True), strict=True):
        scores = [each[0] for each in reply["meta_info"]["output_token_logprobs"]]
        assert_greedy(model, prompt, reply["output_ids"], scores)


def update(server, folder):
    admin = {"Authorization": f"Bearer {ADMIN_KEY}"}
    return server.http.post("/update_weights_from_disk", json={"model_path": str(folder)}, headers=admin).text


def bytes_per_weight(server, model, ranks=1):
    """Of the weights that are quantized, after those that are not and the cache."""
    sizes = {name: each.numel() for name, each in model.named_parameters()}
    layers = sum(size for name, size in sizes.items() if ".layers." in name)
    stats, others = server.device_stats(), sum(sizes.values()) - layers
    return (stats["memory_allocated"] - stats["kv_cache_bytes"] - 4 * others / ranks) / (layers / ranks)


@pytest.mark.parametrize(
    ("kind", "family", "flags"),
    [
        pytest.param(quantized.mixed(), "llama", ["--tp-size=2"], id="compressed-tensors"),
        pytest.param(fp8([128, 128]), "llama", [], id="fp8 blocks"),
        pytest.param(fp8([128, 128]), "deepseek_v3", ["--tp-size=2"], id="fp8 experts"),
        pytest.param(gptq(sym=False, desc_act=True), "qwen3_moe", ["--tp-size=2", "--ep-size=2"], id="gptq"),
        pytest.param(
            quantized.unquantized(lambda each: (1, each.shape[1])), "mixtral", ["--quantization=fp8"], id="rounded"
        ),
    ],
)
def test_each_format(tmp_path, kind, family, flags):
    # SGLang's Mixtral works out its heads' size for itself.
    changes = {"llama": {"attention_bias": True}, "mixtral": {"head_dim": 40}}.get(family, {})
    model = save_quantized(tmp_path, kind, family, **changes)
    with serve(tmp_path, *FLAGS, *flags) as server:
        assert_serves(server, model)
        # Unpacked they would take 4.
        assert bytes_per_weight(server, model, 2 if "--tp-size=2" in flags else 1) < 2
        assert "start the server again" in update(server, tmp_path)
        assert_serves(server, model)


def test_a_step_unpacks_one_expert_at_a_time_and_has_the_scales_for_the_cache(tmp_path):
    quantized.save_many_experts(tmp_path)
    code = """
        import sys, torch
        from sglang.srt.plugins import load_plugins
        load_plugins()
        from sglang.srt.managers.scheduler import Scheduler
        from sglang.srt.runtime_context import SpawnRanks, publish
        from sglang.srt.server_args import PortArgs, prepare_server_args
        from systolic.integrations._steps import padding
        from tests.integrations.quantized import check_step

        arguments = prepare_server_args(["--model-path", *sys.argv[1:]])
        arguments.resolve_once()
        publish(arguments, role="scheduler", ranks=SpawnRanks(world_rank=0, dp_rank=None, gpu_id=0))
        runner = Scheduler(arguments, PortArgs.init_new(arguments)).tp_worker.model_runner
        paged, layers = runner.paged_model, [each.self_attn.attn for each in runner.model.model.layers]
        assert [(each.k_scale, each.v_scale) for each in layers] == [(0.25, 0.5), (1.25, 1.5)]
        inputs = map(torch.from_numpy, padding(8, (8, 8)))
        check_step(paged.step, (*inputs, *paged.caches, *paged.weights), paged.caches)
    """
    run_python(code, args=[tmp_path, *FLAGS, "--kv-cache-dtype=fp8_e4m3"])


def test_an_unquantized_model_refuses_quantized_weights_and_keeps_its_own(tmp_path):
    model = save_tiny(tmp_path / "plain", **quantized.SIZES)
    save_quantized(tmp_path / "fp8", fp8())
    with serve(tmp_path / "plain", *FLAGS) as server:
        assert "started as unquantized" in update(server, tmp_path / "fp8")
        assert_serves(server, model)
        # An update compiles its own copies.
        server.warm = server.device_stats()


def test_another_scheme_is_refused(tmp_path):
    load_plugins()
    save_quantized(tmp_path, (awq()[0] | {"version": "gemv"}, awq()[1]))
    with pytest.raises(ValueError, match="'gemv'; serve a copy in"):
        ModelConfig(str(tmp_path))


def test_the_chat_model_in_4_bits(tmp_path):
    AutoModelForCausalLM.from_pretrained(CHAT_MODEL).save_pretrained(tmp_path)
    model = quantized.quantize(tmp_path, awq(64))
    prompt = AutoTokenizer.from_pretrained(CHAT_MODEL).encode("The three largest cities in the world are")
    with serve(tmp_path, *FLAGS) as server:
        assert_serves(server, model, [prompt])
        # A group of 64 has a float16 scale and a byte for its zero point.
        assert 0.5 + 3 / 64 <= bytes_per_weight(server, model) < 0.6
