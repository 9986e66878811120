"""Whether attention's memory grows in proportion to the length."""

import contextlib
from collections.abc import Callable

import torch
import torch.nn.functional as F

from benchmarks import memory, peers
from benchmarks.places import STRICT, Place
from benchmarks.timing import ratio, turns

SHORT, LONG, HEADS, FEATURES = 4096, 8192, 8, 128


def measurer(_place: Place, length: int) -> Callable[[], int]:
    def attend(count: int) -> None:
        inputs = [torch.ones(1, HEADS, count, FEATURES, device="tpu", requires_grad=True) for _ in range(3)]
        F.scaled_dot_product_attention(*inputs, is_causal=True).sum().backward()
        torch.tpu.synchronize()

    def measure() -> int:
        attend(8)  # Starts the runtime. A call at full length would leave its buffers resident for a while.
        return memory.added_bytes(lambda: attend(length))

    return measure


def run(rounds: int) -> None:
    print(f"attention_memory: causal, with gradients, at length {LONG:,} against {SHORT:,}, each in a new process")
    runs = {SHORT: [], LONG: []}
    for length in turns(list(runs), rounds):
        with contextlib.ExitStack() as stack:
            runs[length].append(peers.start(stack, [STRICT], measurer, length)[STRICT][1])
    short, long = runs.values()
    print(f"  Peak memory: {ratio(long, short)}; {min(long) / 1e6:.0f} MB against {min(short) / 1e6:.0f}")
