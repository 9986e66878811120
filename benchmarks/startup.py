"""What a new process pays: to import torch, and to get a model's first logits with a warm disk cache."""

import compileall
import functools
import os
import subprocess
import sys
from pathlib import Path

import systolic
from benchmarks import peers
from benchmarks.places import CPU, FUSED, STRICT
from benchmarks.timing import interleave, print_table, spread

FIRST_LOGITS = """
import sys, torch
from transformers import AutoModelForCausalLM
from benchmarks import generate, peers
place = peers.enter(sys.argv[1])
with place.in_mode(), torch.no_grad():
    model = AutoModelForCausalLM.from_pretrained(generate.MODEL).to(place.device)
    model(torch.arange(8)[None].to(place.device)).logits.cpu()
"""
# All of `import torch` varies by more than we add to it, so our part of it is taken apart.
AUTOLOAD = """
import time, torch
start = time.perf_counter()
from systolic._autoload import autoload
autoload()
print(time.perf_counter() - start)
"""


def first_logits(name: str) -> None:
    python, environment = peers.python_for(name)
    subprocess.run([python, "-c", FIRST_LOGITS, name], env=environment, check=True, capture_output=True)


def autoload_seconds() -> float:
    environment = {**os.environ, "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}
    return float(subprocess.check_output([sys.executable, "-c", AUTOLOAD], env=environment))


def run(rounds: int) -> None:
    print("startup: a process that loads distilgpt2, computes the logits of 8 tokens and ends, with a warm disk cache")
    compileall.compile_dir(Path(systolic.__file__).parent, quiet=1)  # as pip would have
    names = [STRICT, FUSED, CPU, *(name for name in peers.installed() if name != peers.TORCH_TPU)]
    print_table(interleave({name: functools.partial(first_logits, name) for name in names}, rounds, 1), "s", [CPU])
    print(f"  Added to import torch: {spread([autoload_seconds() * 1e3 for _ in range(2 * rounds)], ' ms')}")
    wheels = sorted((Path(__file__).parents[1] / "dist").glob("*.whl"))
    print(f"  The wheel: {wheels[-1].stat().st_size / 1e6:.2f} MB" if wheels else "  For the wheel's size, make wheel.")
