"""Programs that store something with one release, and go on from it with another. They use only 0.1.0's names.

`python jobs.py JOB write|resume` works in the current folder, and prints as JSON what comes after the checkpoint.
"""

import json
import sys
from pathlib import Path

import torch
from torch import nn

SAVED_AT, STEPS = 3, 7


def small_model():
    model = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.GELU(), nn.Dropout(0.5), nn.Linear(8, 3)).to("tpu")
    return model, torch.optim.AdamW(model.parameters(), lr=0.05)


def step(model, optimizer):
    """Its batch is random too, so that a loss depends on each kind of draw."""
    x = torch.randn(16, 6, device="tpu") + torch.rand(16, 6, device="tpu")
    labels = torch.randint(3, (16,), device="tpu")[torch.randperm(16, device="tpu")]
    loss = nn.functional.cross_entropy(model(x), labels)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


def plain(resumes):
    model, optimizer = small_model()
    if resumes:
        saved = torch.load("checkpoint.pt")
        assert saved["model"]["0.weight"].device.type == "tpu"
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        torch.tpu.set_rng_state(saved["random"])
    else:
        for _ in range(SAVED_AT):
            step(model, optimizer)
        saved = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "random": torch.tpu.get_rng_state()}
        torch.save(saved, "checkpoint.pt")
    return [step(model, optimizer) for _ in range(SAVED_AT, STEPS)]


def accelerate(resumes):
    from accelerate import Accelerator

    accelerator = Accelerator()
    model, optimizer = accelerator.prepare(*small_model())
    if resumes:
        accelerator.load_state("state")
    else:
        for _ in range(SAVED_AT):
            step(model, optimizer)
        accelerator.save_state("state")
    return [step(model, optimizer) for _ in range(SAVED_AT, STEPS)]


def trainer(resumes):
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    config = GPT2Config(vocab_size=16, n_positions=8, n_embd=8, n_layer=1, n_head=2, resid_pdrop=0.3, attn_pdrop=0.3)
    rows = torch.randint(16, (32, 8), generator=torch.Generator().manual_seed(0))
    arguments = TrainingArguments(
        "run",
        max_steps=STEPS,
        learning_rate=0.05,
        per_device_train_batch_size=4,
        logging_steps=1,
        save_steps=SAVED_AT,
        disable_tqdm=True,
    )
    job = Trainer(GPT2LMHeadModel(config), arguments, train_dataset=[{"input_ids": row, "labels": row} for row in rows])
    job.train(resume_from_checkpoint=f"run/checkpoint-{SAVED_AT}" if resumes else None)
    assert job.model.device.type == "tpu"
    return [each["loss"] for each in job.state.log_history[SAVED_AT:STEPS]]


def cached(_resumes):
    x = torch.arange(12.0).view(3, 4).to("tpu")
    return (x @ x.T).sqrt().sum(0).tolist()


def exported(_resumes):
    model, x = small_model()[0].eval(), torch.linspace(-1, 1, 12).view(2, 6)
    torch.tpu.export.to_stablehlo(model, (x.to("tpu"),)).save(Path())
    return model(x.to("tpu")).tolist()


if __name__ == "__main__":
    job, action = sys.argv[1:]
    # A run that resumes must owe nothing to its seed.
    torch.manual_seed(int(action == "resume"))
    print(json.dumps(globals()[job](action == "resume")))
