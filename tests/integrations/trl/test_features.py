"""Pipelines, the offloaded cache, and how many processes `accelerate launch` starts."""

import copy

import pytest
import torch
import transformers

from tests.fake_machine import FakeMachine
from tests.integrations.trl.tiny import make_model, make_tokenizer
from tests.support import run_python


@pytest.mark.parametrize(("device", "expected"), [(None, "tpu"), (0, "tpu"), (-1, "cpu"), ("cpu", "cpu")])
def test_a_pipeline_takes_the_accelerator(device, expected):
    def generate(device):
        made = transformers.pipeline("text-generation", make_model(), tokenizer=make_tokenizer(), device=device)
        return made.model.device.type, made("a b c", max_new_tokens=3, do_sample=False)

    assert generate(device) == (expected, generate("cpu")[1])


def test_a_pipeline_follows_a_device_map_and_refuses_a_second_device():
    model = make_model().to("tpu")
    with pytest.raises(ValueError, match="not this process's device"):
        transformers.pipeline("text-generation", model, tokenizer=make_tokenizer(), device=1)
    model.hf_device_map = {"model": 0, "lm_head": "cpu"}
    assert transformers.pipeline("text-generation", model, tokenizer=make_tokenizer()).device.type == "tpu"


def test_with_no_tpu_a_pipeline_stays_on_the_cpu_until_the_device_is_used():
    code = """
        import torch, transformers
        from tests.integrations.trl.tiny import make_model, make_tokenizer

        def chosen():
            return transformers.pipeline("text-generation", make_model(), tokenizer=make_tokenizer()).device.type

        assert chosen() == "cpu"
        torch.ones(1, device="tpu")
        assert chosen() == "tpu"
        """
    run_python(code, {"TORCH_TPU_PLATFORM": None, "CUDA_VISIBLE_DEVICES": ""})


@pytest.mark.parametrize("cache", ["offloaded", "offloaded_static"])
def test_an_offloaded_cache_gives_the_cpus_logits(cache, mode):
    model, prompt = make_model(layers=3), torch.tensor([[2, 3, 4], [7, 6, 5]])
    settings = {"min_new_tokens": 3, "max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    expected = model.generate(prompt, **settings)
    actual = copy.deepcopy(model).to("tpu").generate(prompt.to("tpu"), cache_implementation=cache, **settings)
    torch.testing.assert_close(actual.logits, expected.logits, check_device=False, rtol=1e-4, atol=1e-5)
    assert actual.past_key_values.layers[-1].keys.device.type == "cpu"


COUNTING = """
    from accelerate.commands import launch

    def started(*options):
        args = launch._validate_launch_command(launch.launch_command_parser().parse_args([*options, "train.py"]))[0]
        return args.num_processes if args.multi_gpu else 1
"""


def test_a_recipe_may_ask_for_tf32():
    run_python(
        """
        import torch, transformers
        transformers.TrainingArguments(tf32=True)
        assert torch.backends.cuda.matmul.fp32_precision == "tf32"
        """
    )


def test_on_a_tpu_the_launcher_starts_a_process_for_each_device(tmp_path):
    code = '    assert [started(), started("--tpu"), started("--num_processes=1"), started("--cpu")] == [4, 4, 1, 1]'
    FakeMachine(tmp_path, device_count=4).run(COUNTING + code, HF_HOME=tmp_path)


def test_with_no_tpu_the_launcher_is_as_it_was(tmp_path):
    variables = {"TORCH_TPU_PLATFORM": None, "CUDA_VISIBLE_DEVICES": "", "HF_HOME": tmp_path}
    run_python(COUNTING + '    assert started("--num_processes=2") == 1', variables)
