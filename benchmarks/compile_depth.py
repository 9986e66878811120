"""The time to compile a deep model against a shallow one, when it is written so that its layer compiles once."""

import functools
import itertools
from collections.abc import Callable

import torch
from torch._higher_order_ops.scan import scan

from benchmarks.timing import print_table, seconds_for, turns
from benchmarks.transformer_torch import WIDTH, Block

SHALLOW, DEEP = 2, 32
# Each compile gets a length that no cache has seen.
LENGTHS = itertools.count(3)


def by_block(blocks: list[Block]) -> Callable[[torch.Tensor], torch.Tensor]:
    compiled = [torch.compile(block, fullgraph=True, dynamic=False) for block in blocks]
    return lambda x: functools.reduce(lambda y, block: block(y), compiled, x)


def by_scan(blocks: list[Block]) -> Callable[[torch.Tensor], torch.Tensor]:
    states = [block.state_dict() for block in blocks]
    weights = {name: torch.stack([state[name].cpu() for state in states]).to("tpu") for name in states[0]}

    def layer(x: torch.Tensor, own: dict[str, torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
        return torch.func.functional_call(blocks[0], own, (x,)), x.sum()

    return torch.compile(lambda x: scan(layer, x, weights)[0], fullgraph=True, dynamic=False)


def compile_seconds(function: Callable[[torch.Tensor], torch.Tensor]) -> float:
    """By how much the first call is slower than the second."""
    torch.compiler.reset()
    x = torch.randn(1, next(LENGTHS), WIDTH).to("tpu")
    with torch.no_grad():
        first, second = (seconds_for(lambda: function(x).cpu()) for _ in range(2))
    return first - second


def run(rounds: int) -> None:
    print(f"compile_depth: tracing and compiling {DEEP} transformer blocks against {SHALLOW}")
    blocks = [Block().to("tpu") for _ in range(DEEP)]
    for way in (by_scan, by_block):
        models = {f"{way.__name__}, {depth} layers": way(blocks[:depth]) for depth in (SHALLOW, DEEP)}
        seconds: dict[str, list[float]] = {name: [] for name in models}
        for name in turns(list(models), 1 + rounds):
            seconds[name].append(compile_seconds(models[name]))
        # The first round also imports the compiler.
        print_table({name: times[1:] for name, times in seconds.items()}, "s", [next(iter(models))])
