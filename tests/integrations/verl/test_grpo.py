"""GRPO through VeRL's own command: a job on the host runtime, and its resumption on a stand-in for a host of v5p."""

import os
import statistics

import pytest
import torch

from tests.fake_machine import FakeMachine
from tests.integrations.verl import jobs, task

STEPS, LAST = jobs.SAVE_EVERY, 3 * jobs.SAVE_EVERY
# Each of the stand-in's processes leaves a report, and the trainer's slice has another folder than vLLM's.
_STARTUP = """
import os
root, is_trainer = systolic._runtime.hardware.ROOT, "WG_BACKEND" in os.environ
os.environ["STRICT_TPU_REPORT"] = f"{root}/report-{os.getpid()}"
os.environ["STRICT_TPU_SLICE_FOLDER"] = f"{root}/{'trainer' if is_trainer else 'vllm'}"
"""


def tpu_host(root):
    """The variables of a machine with four chips, for two slices."""
    machine = FakeMachine(root, "v5p", device_count=4)
    (root / "sitecustomize.py").write_text(machine._prelude() + _STARTUP)
    for name in ("trainer", "vllm"):
        (root / name).mkdir()
    variables = {"TORCH_TPU_PLATFORM": "auto", "STRICT_TPU_LATENCY_US": 0, "STRICT_TPU_SLICE_DEVICES": 2}
    return machine._settings() | variables | {"PYTHONPATH": f"{root}{os.pathsep}{os.environ['PYTHONPATH']}"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    made = tmp_path_factory.mktemp("job")
    task.save(made)
    return made


@pytest.fixture(scope="module")
def first(folder):
    return jobs.train(folder, {"trainer.total_training_steps": STEPS})


@pytest.fixture(scope="module")
def resumed(folder, first):
    """It also gains a reference policy and a second rank of vLLM."""
    changes = {
        "trainer.total_training_steps": LAST,
        "actor_rollout_ref.actor.use_kl_loss": True,
        "actor_rollout_ref.ref.log_prob_micro_batch_size_per_gpu": 32,
        "actor_rollout_ref.rollout.n_gpus_per_node": 2,
        "actor_rollout_ref.rollout.tensor_model_parallel_size": 2,
    }
    return jobs.train(folder, changes, **tpu_host(folder / "machine"))


def reward(metrics, *steps):
    return statistics.mean(metrics[step]["critic/score/mean"] for step in steps)


def test_the_reward_rises(first, resumed):
    assert reward(first, 1, 2) < 0.25
    assert reward(resumed, LAST - 1, LAST) > 0.5


@pytest.mark.parametrize("job", ["first", "resumed"])
def test_the_rollouts_probabilities_are_the_trainers_at_every_step(request, job):
    for metrics in request.getfixturevalue(job).values():
        assert metrics["training/rollout_probs_diff_valid"] == 1
        assert metrics["training/rollout_probs_diff_max"] < 1e-4
        # This one is of the logarithms.
        assert metrics["rollout_corr/log_ppl_abs_diff"] < 1e-4


@pytest.mark.usefixtures("resumed")
@pytest.mark.parametrize("role", ["vllm", "trainer"])
def test_later_steps_and_updates_compile_nothing(folder, role):
    early, late = (jobs.stats_at(folder, step)[role] for step in (STEPS + jobs.SAVE_EVERY, LAST))
    assert [each["compiles"] for each in late] == [each["compiles"] for each in early]
    assert [each["fallbacks"] for each in late] == [0, 0]


def test_a_job_resumes_with_its_weights_and_its_optimizer(folder, resumed):
    assert list(resumed) == list(range(STEPS + 1, LAST + 1))
    # The reference has the weights that a job begins with.
    assert resumed[STEPS + 1]["actor/kl_loss"] > 0.01
    path = folder / f"checkpoints/global_step_{LAST}/actor/optim_world_size_2_rank_1.pt"
    states = torch.load(path, map_location="cpu", weights_only=False)["state"].values()
    assert {int(state["step"]) for state in states} == {LAST}


@pytest.mark.usefixtures("resumed")
def test_each_chip_is_opened_by_one_process(folder):
    texts = [path.read_text() for path in folder.glob("machine/report-*")]
    reports = [dict(line.split("=", 1) for line in text.splitlines()) for text in texts]
    places = sorted((report["TPU_VISIBLE_CHIPS"], report["CLOUD_TPU_TASK_ID"]) for report in reports)
    assert places == [("0", "0"), ("1", "1"), ("2", "0"), ("3", "1")]
    assert {report["TPU_PROCESS_BOUNDS"] for report in reports} == {"1,2,1"}
    assert len({report["TPU_PROCESS_PORT"] for report in reports}) == 4
    assert len({report["TPU_PROCESS_ADDRESSES"] for report in reports}) == 2
