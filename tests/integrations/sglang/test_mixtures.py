"""Mixtures of experts, latent attention, sinks and float8 caches, in small models with random weights."""

import secrets

import pytest
import torch

from tests.integrations.sglang.servers import serve
from tests.integrations.vllm.models import MIXTURES, assert_greedy, random_prompts, round_cache, save_mixture

TOKENS, ADMIN_KEY = 512, secrets.token_hex()
FLAGS = (
    "--skip-tokenizer-init",
    "--dtype=float32",
    "--max-running-requests=4",
    "--chunked-prefill-size=8",
    "--page-size=8",
    f"--max-total-tokens={TOKENS}",
    f"--admin-api-key={ADMIN_KEY}",
)


def assert_served(server, model):
    prompts = random_prompts(2, 20, 75)
    for prompt, reply in zip(prompts, server.generate(prompts, 12, return_logprob=True), strict=True):
        scores = [score for score, *_ in reply["meta_info"]["output_token_logprobs"]]
        assert_greedy(model, prompt, reply["output_ids"], scores)


@pytest.mark.parametrize("kind", MIXTURES)
def test_mixture(tmp_path, kind):
    """The second weights differ in those too that are kept outside their modules."""
    first, second = (save_mixture(tmp_path / str(seed), kind, seed) for seed in range(2))
    with serve(tmp_path / "0", *FLAGS) as server:
        assert_served(server, first)
        server.assert_warm()
        update = {"json": {"model_path": str(tmp_path / "1")}, "headers": {"Authorization": f"Bearer {ADMIN_KEY}"}}
        server.http.post("/update_weights_from_disk", **update).raise_for_status()
        server.warm = server.device_stats()
        assert_served(server, second)


@pytest.mark.parametrize(
    ("kind", "cache", "dtype", "features"),
    [("mixtral", "fp8_e4m3", torch.float8_e4m3fn, 2 * 2 * 16), ("deepseek_v3", "fp8_e5m2", torch.float8_e5m2, 32 + 8)],
)
def test_a_float8_cache(tmp_path, kind, cache, dtype, features):
    model = save_mixture(tmp_path, kind)
    round_cache(model, dtype)
    with serve(tmp_path, *FLAGS, f"--kv-cache-dtype={cache}") as server:
        assert_served(server, model)
        # Two layers, and a page for the padding.
        assert server.warm["kv_cache_bytes"] == 2 * (TOKENS + 8) * features


@pytest.mark.parametrize(("kind", "expert_ranks"), [("deepseek_v3", 2), ("qwen3_moe", 2), ("gpt_oss", 1)])
def test_two_processes(tmp_path, kind, expert_ranks):
    model = save_mixture(tmp_path, kind)
    # Once is enough to show that XLA's CUDA compiler accepts the ranks' programs.
    checked = {"TORCH_TPU_CHECK_TARGET": "h100"} if kind == "deepseek_v3" else {}
    with serve(tmp_path, *FLAGS, "--tp-size=2", f"--ep-size={expert_ranks}", variables=checked) as server:
        assert_served(server, model)


def test_experts_that_the_ranks_cannot_share_are_refused(tmp_path):
    save_mixture(tmp_path, "mixtral", num_local_experts=3)
    with (
        pytest.raises(RuntimeError, match="an --ep-size that divides 3"),
        serve(tmp_path, *FLAGS, "--tp-size=2", "--ep-size=2"),
    ):
        pass
