"""Weights that arrive from the trainer, in a vLLM engine within this process."""

import concurrent.futures
import copy

import pytest
import torch
from verl.workers.engine.fsdp.utils import unfuse_moe_params

from systolic.integrations.verl import transfer
from tests.integrations.vllm import models
from tests.integrations.vllm.engines import complete, engine
from tests.support import counted

SMALL = {
    "worker_cls": "systolic.integrations.verl.worker.RolloutWorker",
    "kv_cache_memory_bytes": 1 << 20,
    "load_format": "dummy",
    "logprobs_mode": "processed_logprobs",
    "compilation_config": {"compile_sizes": [32]},
}
PROMPTS = models.random_prompts(5, 19)


def update(llm, weights):
    store = transfer.open_store("127.0.0.1")
    with concurrent.futures.ThreadPoolExecutor() as pool:
        sent = pool.submit(transfer.send, store, 2, unfuse_moe_params(weights.items()))
        llm.collective_rpc("receive_weights", args=(store.host, store.port, 2, 1))
        sent.result()
    llm.reset_prefix_cache()


@torch.no_grad()
def disturb(model):
    for weight in model.state_dict().values():
        weight.add_(torch.randn_like(weight), alpha=0.05)


def assert_serves(llm, model, temperature=0.7, vocabulary=None):
    outputs = complete(llm, PROMPTS, 4, [{"temperature": temperature, "logprobs": 0}] * len(PROMPTS))
    for prompt, output in zip(PROMPTS, outputs, strict=True):
        tokens, reported = list(output.outputs[0].token_ids), output.outputs[0].logprobs
        rows = (models.logprobs(model, prompt + tokens)[len(prompt) - 1 :, :vocabulary] / temperature).log_softmax(1)
        expected = [rows[place, token].item() for place, token in enumerate(tokens)]
        assert [row[token].logprob for row, token in zip(reported, tokens, strict=True)] == pytest.approx(
            expected, abs=2e-4
        )


# vLLM loads biases by another path. DeepSeek-V3 has experts and latent attention.
@pytest.mark.parametrize(
    ("kind", "changes"), [("qwen2", {"tie_word_embeddings": True}), ("deepseek_v3", models.MIXTURES["deepseek_v3"])]
)
def test_updates_are_served_and_only_the_first_may_compile(tmp_path, kind, changes):
    model = models.save_tiny(tmp_path, kind, **copy.deepcopy(changes))
    with engine(tmp_path, **SMALL) as llm:
        update(llm, model.state_dict())
        assert_serves(llm, model)
        with counted() as growth:
            memory = torch.tpu.memory_allocated()
            for _ in range(10):
                disturb(model)
                update(llm, model.state_dict())
                assert_serves(llm, model)
            llm.collective_rpc("monkey_patch_model", kwargs={"vocab_size": 100})
            assert_serves(llm, model, vocabulary=100)
        assert (growth["programs"], growth["compiles"], growth["fallbacks"]) == (0, 0, 0)
        assert torch.tpu.memory_allocated() <= memory


def test_an_update_that_leaves_out_a_weight_is_an_error(tmp_path):
    model = models.save_tiny(tmp_path, num_hidden_layers=1)
    with engine(tmp_path, **SMALL) as llm:
        with pytest.raises(ValueError, match=r"no weights for model\.norm\.weight\."):
            update(llm, {name: weight for name, weight in model.state_dict().items() if name != "model.norm.weight"})
        update(llm, model.state_dict())
        assert_serves(llm, model)
