"""A training function as Ray's users write them, with no word of the device."""

import os
import signal
import tempfile
from pathlib import Path

import ray.train
import ray.train.torch
import torch
from torch.utils.data import DataLoader, TensorDataset

from tests.ranks.model import BATCH, STEPS, batch, loss_of, optimizer_for, transformer

FATAL_STEP = 2


def train(config):
    context = ray.train.get_context()
    model = ray.train.torch.prepare_model(transformer("cpu"))
    optimizer, history = optimizer_for(model), []
    if checkpoint := ray.train.get_checkpoint():
        state = load(checkpoint)
        model.module.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        history = state["history"]

    first = len(history)
    rows = TensorDataset(*map(torch.cat, zip(*map(batch, range(first, STEPS)), strict=True)))
    loader = ray.train.torch.prepare_data_loader(DataLoader(rows, BATCH // context.get_world_size()))
    for step, (tokens, targets) in enumerate(loader, first):
        if (step, context.get_world_rank()) == (FATAL_STEP, config["victim"]) and not checkpoint:
            # Waits until Ray has the last checkpoint, so that the step at which the job resumes is certain.
            ray.train.get_all_reported_checkpoints()
            model.module[1].register_full_backward_hook(lambda *_: os.kill(os.getpid(), signal.SIGKILL))
        loss = loss_of(model(tokens), targets)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        torch.distributed.all_reduce(loss := loss.detach(), torch.distributed.ReduceOp.AVG)
        history.append({"loss": loss.item(), "began_at": first, "place": place_of(loss)})
        with tempfile.TemporaryDirectory() as folder:
            state = {"model": model.module.state_dict(), "optimizer": optimizer.state_dict(), "history": history}
            torch.save(state, Path(folder, "state.pt"))
            own = ray.train.Checkpoint.from_directory(folder) if context.get_world_rank() == 0 else None
            ray.train.report({"step": step}, checkpoint=own)


def place_of(tensor):
    return (
        tensor.device.type,
        torch.tpu.runtime(),
        str(torch.distributed.get_backend()),
        torch.tpu.stats()["fallbacks"],
    )


def load(checkpoint):
    with checkpoint.as_directory() as folder:
        return torch.load(Path(folder, "state.pt"), map_location="cpu")
