"""Whether recording, cutting and printing a graph grow in proportion to it."""

import contextlib
from collections.abc import Callable

import torch

from benchmarks import memory, peers
from benchmarks.places import STRICT, Place
from benchmarks.timing import ratio, seconds_for, turns

SMALL, LARGE = 10_000, 100_000


def measurer(_place: Place, nodes: int) -> Callable[[], list[float]]:
    from systolic.recording import Recording

    def print_graph(count: int) -> None:
        def function(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
            for _ in range(count // 4):
                x = (x + (x @ weight).tanh()).softmax(-1)
            return x

        text = Recording(function, *[torch.empty(8, 8, device="meta")] * 2).stablehlo
        if text.count("stablehlo.tanh") != count // 4:
            raise SystemExit("The program lacks some of its ops.")

    def measure() -> list[float]:
        print_graph(4)
        seconds = []
        added = memory.added_bytes(lambda: seconds.append(seconds_for(lambda: print_graph(nodes))))
        return [seconds[0], added]

    return measure


def run(rounds: int) -> None:
    print(f"graph_size: recording, cutting and printing {LARGE:,} nodes against {SMALL:,}, each in a new process")
    runs = {SMALL: [], LARGE: []}
    for nodes in turns(list(runs), rounds):
        with contextlib.ExitStack() as stack:
            runs[nodes].append(peers.start(stack, [STRICT], measurer, nodes)[STRICT][1])
    for index, (title, unit, scale) in enumerate([("Time", "ms", 1e3), ("Memory", "MB", 1e-6)]):
        small, large = ([each[index] for each in runs[nodes]] for nodes in runs)
        print(f"  {title}: {ratio(large, small)}; {min(large) * scale:.0f} {unit} against {min(small) * scale:.0f}")
