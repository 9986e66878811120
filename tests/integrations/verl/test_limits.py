"""What is refused, and that VeRL is left alone where there is no TPU."""

import re

import hydra
import pytest
import verl.utils.config

from systolic.integrations.verl import placement
from tests.fake_machine import FakeMachine
from tests.integrations.verl import jobs
from tests.support import run_python

ROLLOUT = "actor_rollout_ref.rollout"


def validate(overrides):
    with hydra.initialize_config_module("verl.trainer.config", version_base=None):
        config = hydra.compose("ppo_trainer", overrides)
    verl.utils.config.validate_config(config, use_reference_policy=False, use_critic=False)


def fixes_for(overrides):
    with pytest.raises(ValueError, match='cannot run on "tpu"') as error:
        validate(overrides)
    return [fix for line in re.findall(r"^  (.*?)    \(", str(error.value), re.MULTILINE) for fix in line.split()]


def test_the_defaults_are_refused_once_with_all_that_mends_them():
    sizes = [f"{ROLLOUT}.log_prob_micro_batch_size_per_gpu=1", "actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=1"]
    fixes = fixes_for(sizes)
    assert set(fixes) >= {f"{key}={value}" for key, value in jobs.REQUIRED.items()}
    validate([*sizes, *fixes])


@pytest.mark.parametrize(
    ("change", "fix"),
    [
        ("trainer.v1.trainer_mode=colocate_async", "trainer.v1.trainer_mode=separate_async"),
        ("actor_rollout_ref.hybrid_engine=True", "actor_rollout_ref.hybrid_engine=False"),
        ("reward.reward_model.enable=True", "reward.reward_model.enable_resource_pool=True"),
        ("trainer.nnodes=2", "trainer.nnodes=1"),
        (f"{ROLLOUT}.tensor_model_parallel_size=2", f"{ROLLOUT}.tensor_model_parallel_size=1"),
        (f"{ROLLOUT}.checkpoint_engine.backend=nccl", f"{ROLLOUT}.checkpoint_engine.backend=gloo"),
        (f"{ROLLOUT}.quantization=fp8", f"{ROLLOUT}.quantization=null"),
        ("actor_rollout_ref.model.lora_rank=4", "actor_rollout_ref.model.lora.merge=True"),
        (
            "actor_rollout_ref.actor.fsdp_config.ulysses_sequence_parallel_size=2",
            "actor_rollout_ref.actor.fsdp_config.ulysses_sequence_parallel_size=1",
        ),
    ],
)
def test_a_setting_is_refused_with_its_fix(tmp_path, change, fix):
    assert fixes_for([*jobs.overrides(jobs.settings(tmp_path)), change]) == [fix]


def test_slices_of_one_host_are_neighbours_with_ports_of_their_own(tmp_path):
    FakeMachine(tmp_path, "v5p", device_count=4).run(
        f"""
        import pytest, torch
        from {placement.__name__} import slice_variables

        first, second = slice_variables([1, 0]), slice_variables([2, 3])
        assert (first["TPU_VISIBLE_DEVICES"], second["TPU_VISIBLE_DEVICES"]) == ("0,1", "2,3")
        assert first["TORCH_TPU_TOPOLOGY"] == "1,2,1"
        assert first["TORCH_TPU_SLICEBUILDER_ADDRESSES"] != second["TORCH_TPU_SLICEBUILDER_ADDRESSES"]
        for devices in ([1, 2], [0, 2], [0, 1, 2]):
            with pytest.raises(ValueError, match="form no slice|form slices of"):
                slice_variables(devices)
        """
    )


def test_without_a_tpu_verl_chooses_as_usual():
    code = "from verl.utils.device import get_device_name; assert get_device_name() == 'cuda'"
    run_python(code, {"TORCH_TPU_PLATFORM": None})
