"""FSDP training that saves each step, and whose last rank is killed in the middle of one on the first attempt."""

import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from tests.ranks import job
from tests.ranks.model import STEPS, optimizer_for, reference, transformer
from tests.ranks.training import fsdp, load, own_batch, save, stepper

FATAL_STEP = 2


def main(folder):
    scheme = fsdp(transformer("tpu"))
    optimizer = optimizer_for(scheme.model)
    done = sorted(int(path.parent.name) for path in folder.glob("*/.metadata"))
    if done:
        load(scheme, optimizer, folder / str(done[-1]))
    for number in range(len(done), STEPS):
        if number == FATAL_STEP and not done and dist.get_rank() == dist.get_world_size() - 1:
            scheme.model[1].register_full_backward_hook(lambda *_: os.kill(os.getpid(), signal.SIGKILL))
        loss = stepper(scheme, optimizer)(*own_batch(scheme, number)).item()
        assert abs(loss - reference()[0][number]) < 1e-4
        save(scheme, optimizer, folder / str(number))
        print(f"step {number} is saved", flush=True)


if __name__ == "__main__":
    with job(), torch.tpu.set_eager_mode(torch.tpu.EagerMode.DEFER_AND_FUSE):
        main(Path(sys.argv[1]))
