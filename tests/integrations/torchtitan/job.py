"""A job under TorchTitan's own command, and its comparison with the CPU from the same first weights."""

import dataclasses
import re
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

from tests.integrations.isolation import isolated
from tests.ranks import assert_passed, free_port, run_together, torchrun_command
from tests.ranks.hosts import on_two_hosts

# The log has five decimals. TorchTitan multiplies by the experts' weights in bfloat16, whatever it is told.
FLOAT32_TOLERANCE, EXPERTS_TOLERANCE, BFLOAT16_TOLERANCE = 5e-5, 5e-4, 5e-3


@dataclasses.dataclass
class BaseJob:
    """Each release has its own `train` and `train_on_the_cpu`, which give each step's loss and gradient norm."""

    folder: Path
    ranks: int
    arguments: list[str]
    is_on_two_hosts: bool = False

    def launch(self, *own):
        if self.is_on_two_hosts:
            result = on_two_hosts(self.ranks // 2, "torchtitan.train", *own, *self.arguments)
        else:
            launch = ["--nproc-per-node", self.ranks, "--master-addr", "127.0.0.1", "--master-port", free_port()]
            command = torchrun_command(launch, ["-m", "torchtitan.train", *own, *self.arguments])
            [result] = run_together([(isolated(command), {})])
        assert_passed(result)
        self.log = result.stdout
        assert "TPU capacity: XLA host" in self.log
        lines = re.findall(r"step: +(\d+) .*?loss: +(\S+) .*?grad_norm: +(\S+)", self.log)
        return {int(number): (float(loss), float(norm)) for number, loss, norm in lines}

    def checkpoint(self, step):
        return self.folder / f"checkpoint/step-{step}"

    def saved_weights(self, step):
        shapes = dcp.FileSystemReader(self.checkpoint(step)).read_metadata().state_dict_metadata
        names = [name for name in shapes if name.startswith(("tok_embeddings.", "layers.", "norm.", "lm_head."))]
        weights = {name: torch.empty(shapes[name].size) for name in names}
        dcp.load(weights, checkpoint_id=self.checkpoint(step), no_dist=True)
        assert weights
        return weights

    def assert_follows_the_cpu(self, tolerance):
        expected = self.train_on_the_cpu()
        self.steps = self.train()
        print("device", self.steps, "CPU", expected, sep="\n")
        assert self.steps.keys() == expected.keys()
        for number, (loss, norm) in self.steps.items():
            assert loss == pytest.approx(expected[number][0], abs=tolerance), f"step {number}"
            assert norm == pytest.approx(expected[number][1], rel=10 * tolerance), f"step {number}"

    def assert_resumes(self):
        weights = self.saved_weights(4)
        shutil.rmtree(self.checkpoint(4))
        assert self.train() == {number: self.steps[number] for number in (3, 4)}
        torch.testing.assert_close(self.saved_weights(4), weights, rtol=0, atol=0)
