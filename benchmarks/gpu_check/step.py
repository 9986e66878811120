"""Times one workload's step for one contender, as a job: `step WORKLOAD CONTENDER host|gpu STEM`."""

import json
import math
import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch

from benchmarks.gpu_check import plan
from benchmarks.places import (
    COMPILED,
    COMPILING_PLACES,
    FUSED,
    ONE_LAUNCH_PLACES,
    PLACES,
    REDUCED,
    REPLAYED,
    STRICT,
    Place,
)
from benchmarks.timing import seconds_for
from benchmarks.workloads import contenders, torch_models

ROUNDS, ROUND_SECONDS = 5, 0.05
WARM_UP_STEPS, MOST_WARM_UPS = 3, 6


def steps_for(
    name: str, contender: str, on_gpu: bool, before_waiting: Callable[[], None]
) -> Callable[[int], list[float]]:
    workload = torch_models.build(name, is_large=on_gpu)
    if contender == plan.JAX:
        os.environ.update(JAX_PLATFORMS="cuda" if on_gpu else "cpu", XLA_PYTHON_CLIENT_PREALLOCATE="false")
        from benchmarks.workloads import jax_contenders

        return contenders.repeated(jax_contenders.jit_step(workload, before_waiting))
    ours = {plan.STRICT: PLACES[STRICT], plan.FUSED: PLACES[FUSED], plan.COMPILED: COMPILING_PLACES[COMPILED]}
    ours |= {plan.REDUCED: ONE_LAUNCH_PLACES[REDUCED], plan.REPLAYED: ONE_LAUNCH_PLACES[REPLAYED]}
    place = ours.get(contender) or Place("cuda" if on_gpu else "cpu", compiles=contender == plan.INDUCTOR)
    return contenders.repeated(contenders.torch_step(place, workload, before_waiting), place)


def warm_up(steps: Callable[[int], list[float]], is_ours: bool) -> None:
    """Until a few steps have brought no new program."""
    for _ in range(MOST_WARM_UPS):
        programs = is_ours and torch.tpu.stats()["programs"]
        steps(WARM_UP_STEPS)
        if not is_ours or torch.tpu.stats()["programs"] == programs:
            return
    raise SystemExit("It still compiles at every step.")


def main(name: str, contender: str, where: str, stem: str) -> None:
    def note(event: str) -> None:
        print(f"{time.strftime('%T')}, after {time.process_time():.1f} s of CPU time: {event}")

    issued: list[float] = []
    note("imported")
    steps = steps_for(name, contender, where == "gpu", lambda: issued.append(time.perf_counter()))
    note("built the model")
    first = steps(1)
    note("took the first step")
    warm_up(steps, contender in plan.OURS)
    note("warmed up")
    Path(f"{stem}.ready").touch()
    sys.stdin.readline()
    count = math.ceil(ROUND_SECONDS / seconds_for(lambda: steps(1)))
    seconds = statistics.median(seconds_for(lambda: steps(count)) for _ in range(ROUNDS)) / count
    launches = contender in plan.OURS and torch.tpu.stats()["launches"]
    issuing = []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        steps(1)
        issuing.append(issued[-1] - start)
    result = {"seconds": seconds, "first": first, "seconds_to_issue": statistics.median(issuing)}
    if contender in plan.OURS:
        result["launches"] = (torch.tpu.stats()["launches"] - launches) / ROUNDS
    partial = Path(f"{stem}.partial")
    partial.write_text(json.dumps(result))
    partial.rename(f"{stem}.json")


if __name__ == "__main__":
    main(*sys.argv[1:])
