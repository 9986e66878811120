"""The training engine in this process, against Transformers on the CPU with one sequence at a time."""

import pytest
import torch
import torch.distributed as dist
from verl.trainer.config import CheckpointConfig
from verl.utils import tensordict_utils
from verl.workers.config import FSDPEngineConfig, FSDPOptimizerConfig, HFModelConfig
from verl.workers.engine import EngineRegistry

from tests.integrations.vllm import models
from tests.support import counted

TEMPERATURE = 0.7


@pytest.fixture(scope="module", autouse=True)
def group():
    dist.init_process_group("cpu:gloo,tpu:tpu_dist", rank=0, world_size=1, store=dist.HashStore())
    yield
    dist.destroy_process_group()


def start(folder, dtype="fp32", **options):
    engine = EngineRegistry.new(
        "language_model",
        "fsdp2",
        model_config=HFModelConfig(path=str(folder), load_tokenizer=False),
        engine_config=FSDPEngineConfig(strategy="fsdp2", mixed_precision={"param_dtype": dtype}, **options),
        optimizer_config=FSDPOptimizerConfig(total_training_steps=1),
        checkpoint_config=CheckpointConfig(),
    )
    engine.initialize()
    return engine


def batch_of(sequences):
    tokens = torch.nested.as_nested_tensor(list(map(torch.tensor, sequences)), layout=torch.jagged)
    options = {"temperature": TEMPERATURE, "calculate_entropy": True, "calculate_sum_pi_squared": True}
    options |= {"use_dynamic_bsz": False, "micro_batch_size_per_gpu": 2}
    return tensordict_utils.get_tensordict({"input_ids": tokens, "loss_mask": torch.ones_like(tokens)}, options)


def expected_of(model, sequence):
    rows = torch.distributions.Categorical(logits=model(torch.tensor([sequence])).logits[0, :-1] / TEMPERATURE)
    log_probs = rows.log_prob(torch.tensor(sequence[1:]))
    return {"log_probs": log_probs, "entropy": rows.entropy(), "sum_pi_squared": rows.probs.square().sum(1)}


def loss_of(model_output, data, dp_group):
    return sum(row[:-1].sum() for name in ("log_probs", "entropy") for row in model_output[name].unbind()), {}


# The reference policy is the one that is forward only, and keeps its weights on the host.
@pytest.mark.parametrize(("dtype", "forward_only", "tolerance"), [("fp32", False, 1e-4), ("bf16", True, 0.3)])
def test_scores_are_those_of_the_cpu(tmp_path, dtype, forward_only, tolerance):
    model = models.save_tiny(tmp_path, num_hidden_layers=1)
    engine, sequences = start(tmp_path, dtype, forward_only=forward_only), models.random_prompts(7, 2, 30, 11)
    with engine.eval_mode():
        outputs = engine.infer_batch(batch_of(sequences))["model_output"]
    for row, sequence in enumerate(sequences):
        actual = {name: scores[row][:-1] for name, scores in outputs.items()}
        torch.testing.assert_close(actual, expected_of(model, sequence), atol=tolerance, rtol=0)


def test_gradients_are_those_of_the_cpu_and_other_lengths_compile_nothing(tmp_path):
    model = models.save_tiny(tmp_path, num_hidden_layers=1, tie_word_embeddings=True)
    engine = start(tmp_path)

    def check(*lengths):
        sequences = models.random_prompts(*lengths)
        model.zero_grad()
        for expected in (expected_of(model, sequence) for sequence in sequences):
            (expected["log_probs"].sum() + expected["entropy"].sum()).backward()
        with engine.train_mode():
            engine.forward_backward_batch(batch_of(sequences), loss_of)
            actual = {name: each.grad.to_local().cpu() for name, each in engine.module.named_parameters()}
        expected = {name: each.grad for name, each in model.named_parameters()}
        torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)

    check(7, 2, 30, 11)
    check(7, 2, 30, 11)
    with counted() as growth:
        check(3, 41, 5, 6)
        check(100, 9, 2, 2)
    assert (growth["compiles"], growth["fallbacks"]) == (0, 0)
