"""Long runs, in which what the process holds must level off."""

import math
import os
import random
import re
from pathlib import Path

import torch
import torch.nn.functional as F

from tests.support import assert_same

FUSE = torch.tpu.EagerMode.DEFER_AND_FUSE


def holdings():
    status = Path("/proc/self/status").read_text()
    cache = [each for each in Path(os.environ["TORCH_TPU_CACHE_DIR"]).rglob("*") if each.is_file()]
    return {
        "compiles": torch.tpu.stats()["compiles"],
        "resident MB": int(re.search(r"VmRSS:\s*(\d+)", status)[1]) // 1024,
        "device kB": torch.tpu.memory_allocated() // 1024,
        "threads": int(re.search(r"Threads:\s*(\d+)", status)[1]),
        "descriptors": len(list(Path("/proc/self/fd").iterdir())),
        "cache kB": sum(each.stat().st_size for each in cache) // 1024,
    }


def train(steps):
    """A model learns to count, with a new length and learning rate at each step. Returns the holdings at each tenth."""
    rng, samples = random.Random(0), []
    layers = torch.nn.Embedding(16, 16), torch.nn.LayerNorm(16), torch.nn.Dropout(0.1), torch.nn.Linear(16, 16)
    model = torch.nn.Sequential(*layers).to("tpu")
    optimizer = torch.optim.AdamW(model.parameters())
    with torch.tpu.set_eager_mode(FUSE):
        for step in range(1, steps + 1):
            tokens = torch.randint(16, (4, rng.randint(2, 300))).to("tpu")
            optimizer.param_groups[0]["lr"] = 0.02 * (1.1 + math.cos(step / 100))
            loss = F.cross_entropy(model(tokens).flatten(0, 1), (tokens.flatten() + 1) % 16)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if step % (steps // 10) == 0:
                assert loss.item() < 0.5
                samples.append(holdings())
    middle, last = samples[4], samples[-1]
    allowed = {"resident MB": middle["resident MB"] // 50, "device kB": 16}
    assert all(last[name] <= middle[name] + allowed.get(name, 0) for name in last), samples
    return samples


def defer(count):
    """So many ops with no read, in one chain."""
    x = torch.zeros(4, device="tpu")
    with torch.tpu.set_eager_mode(FUSE):
        for _ in range(count):
            x = x + 1
    assert_same(x, torch.full((4,), float(count)))


def differentiate_chain(depth):
    """A chain that never repeats itself, so that only the limit on pending ops cuts it, and then its gradient."""
    rng, results = random.Random(0), []
    signs = [rng.random() < 0.5 for _ in range(depth)]
    for device in ("cpu", "tpu"):
        x = leaf = torch.ones(4, device=device, requires_grad=True)
        with torch.tpu.set_eager_mode(FUSE):
            for flips in signs:
                x = -x if flips else x + 1
            x.sum().backward()
        results.append((x, leaf.grad))
    assert_same(results[1], results[0])
