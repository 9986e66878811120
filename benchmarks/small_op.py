"""The host's cost for one op, on tensors so small that the arithmetic is free."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from benchmarks import peers
from benchmarks.places import CPU, PLACES, Place
from benchmarks.timing import interleave, print_table

SIZE = 16
CHAIN = 200
CHAINS_A_ROUND = 10
JAX = "JAX op by op"


def chain(step: Any) -> Any:
    total = step
    for _ in range(CHAIN):
        total = total + step
    return total


def torch_contender(place: Place) -> Callable[[], Any]:
    step = torch.ones(SIZE).to(place.device)

    def work() -> list[float]:
        for _ in range(CHAINS_A_ROUND):
            with place.running():
                # Held until the wait is over: a deferred result that nobody holds is never computed.
                total = chain(step)
        return total.tolist()

    return work


def jax_contender() -> Callable[[], Any]:
    import jax.numpy as jnp  # The peers' environments lack it.

    step = jnp.ones(SIZE, jnp.float32)

    def work() -> Any:
        for _ in range(CHAINS_A_ROUND):
            total = chain(step).block_until_ready()
        return total.tolist()

    return work


def run(rounds: int) -> None:
    print(f"small_op: one add of {SIZE} floats, in chains of {CHAIN} with a wait after each")
    contenders = {**{name: torch_contender(place) for name, place in PLACES.items()}, JAX: jax_contender()}
    with contextlib.ExitStack() as stack:
        contenders |= {name: work for name, (work, _) in peers.start(stack, peers.installed(), torch_contender).items()}
        for name, work in contenders.items():
            if work() != [CHAIN + 1] * SIZE:
                raise SystemExit(f"{name} computed the wrong sum")
        seconds = interleave(contenders, rounds)
    each_op = {name: [time / (CHAIN * CHAINS_A_ROUND) for time in times] for name, times in seconds.items()}
    print_table(each_op, "us", [JAX, CPU])
