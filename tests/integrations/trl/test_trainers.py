"""Losses and gradient norms must be those of as many CPU processes. Trainer and SFT also resume."""

import functools
import json
import sys
from pathlib import Path

import pytest

from tests.integrations.isolation import isolated
from tests.ranks import assert_passed, run_together, torchrun_command

JOB = ["-m", "tests.integrations.trl.job"]
TORCHRUN = torchrun_command(["--nproc-per-node", 2, "--master-addr", "127.0.0.1"], [])
LAUNCH = [Path(sys.executable).with_name("accelerate"), "launch", "--num_processes=2", "--main_process_ip=127.0.0.1"]
FSDP2 = ["--use_fsdp", "--fsdp_version=2", "--fsdp_auto_wrap_policy=TRANSFORMER_BASED_WRAP"]
TOLERANCES = {"no": 1e-4, "fp16": 5e-3, "bf16": 3e-2}
EACH = ["plain:no", "sft:no", "dpo:no", "grpo:no"]


@pytest.fixture(scope="module")
def check(tmp_path_factory):
    def run(launcher, device, scheme, cases, **variables):
        folder = tmp_path_factory.mktemp(device)
        command = isolated([*launcher, *JOB, device, scheme, folder, *cases])
        assert_passed(*run_together([(command, {"HF_HOME": folder, **variables})], timeout=500))
        return {case: json.loads((folder / f"{case}.json").read_text()) for case in cases}

    @functools.cache
    def on_cpu(is_alone):
        launcher, scheme = ([sys.executable], "alone") if is_alone else (TORCHRUN, "ddp")
        return run(launcher, "cpu", scheme, EACH, TORCH_TPU_PLATFORM="off")

    def checking(launcher, scheme, cases, **variables):
        for case, logged in run(launcher, "tpu", scheme, cases, **variables).items():
            kind, precision = case.split(":")
            assert len(logged) == 6
            expected = on_cpu(scheme == "alone")[f"{kind}:no"]
            assert logged == pytest.approx(expected, rel=TOLERANCES[precision], abs=1e-6), case

    return checking


def test_one_device(check):
    check([sys.executable], "alone", [*EACH, "plain:fp16"])


def test_ddp_under_accelerate_launch(check):
    check(LAUNCH, "ddp", [*EACH, "sft:fp16"])


def test_fsdp2_under_accelerate_launch(check):
    check([*LAUNCH, *FSDP2], "fsdp", [*EACH, "plain:fp16", "sft:bf16"])


def test_fsdp2_under_torchrun(check):
    check(TORCHRUN, "fsdp-by-arguments", EACH, TORCH_TPU_DEFER_AND_FUSE=1)


def test_the_flag_for_a_tpu_names_the_device(check):
    check([*LAUNCH, "--tpu"], "ddp", ["plain:no"], TORCH_TPU_PLATFORM="auto")
