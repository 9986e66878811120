"""The host's cost for one call of a compiled function of one op, against Inductor on the CPU."""

from collections.abc import Callable

import torch

from benchmarks.places import PLACES, STRICT, Place
from benchmarks.timing import interleave, print_table

SIZE = 16
CALLS = 2000
OURS, INDUCTOR = "Systolic compiled", "Inductor on the CPU"


def contender(place: Place, function: Callable[..., torch.Tensor]) -> Callable[[], torch.Tensor]:
    compiled, step = torch.compile(function, fullgraph=True), torch.ones(SIZE).to(place.device)

    def work() -> torch.Tensor:
        total = step
        with place.running():
            for _ in range(CALLS):
                total = compiled(total, step)
        return total

    return work


def run(rounds: int) -> None:
    print(f"compiled_call: a compiled add of {SIZE} floats, in chains of {CALLS} calls with a wait after each")
    # A function each, so that neither has to pass over the other's guards.
    contenders = {
        OURS: contender(PLACES[STRICT], lambda x, y: x + y),
        INDUCTOR: contender(Place("cpu"), lambda x, y: x + y),
    }
    for name, work in contenders.items():
        if work().tolist() != [CALLS + 1] * SIZE:
            raise SystemExit(f"{name} computed the wrong sum")
    seconds = interleave(contenders, rounds)
    print_table({name: [time / CALLS for time in times] for name, times in seconds.items()}, "us", [INDUCTOR])
