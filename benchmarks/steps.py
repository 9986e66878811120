"""One step of each workload, in each of our ways to run it, against JAX, Inductor and PyTorch on the CPU."""

import contextlib
import functools
import math
import statistics
from collections.abc import Callable, Sequence

import torch

from benchmarks import memory, peers
from benchmarks.places import (
    COMPILED,
    COMPILING_PLACES,
    CPU,
    FUSED,
    INDUCTOR,
    ONE_LAUNCH_PLACES,
    PLACES,
    REDUCED,
    REPLAYED,
    STRICT,
)
from benchmarks.timing import interleave, print_table, seconds_for
from benchmarks.workloads import NAMES, jax_contenders, torch_models
from benchmarks.workloads.contenders import repeated, repeated_torch_step
from systolic import _C, testing

JAX, JAX_HERE = "jax.jit", "JAX's program on our plugin"
CHECKED_STEPS = 3
# Wide enough for a TPU's default precision, which multiplies in bfloat16.
TOLERANCE = {"host": 2e-3, "tpu": 3e-2, "cuda": 3e-2}
# A turn repeats its step for about this long, so that waking threads is no part of the figure.
TURN_SECONDS = 0.1
COMPARED = [
    *((ours, theirs) for ours in (REPLAYED, REDUCED, COMPILED) for theirs in (JAX_HERE, JAX, INDUCTOR)),
    (FUSED, COMPILED),
    (FUSED, CPU),
    (STRICT, FUSED),
]


def check_results(results: dict[str, list[float]]) -> None:
    """Later steps depend on the gradients and the optimizer, so this shows that all are doing the same work."""
    bound = TOLERANCE[torch.tpu.runtime()] * max(map(abs, results[CPU]))
    for name, own in results.items():
        if not all(math.isclose(*pair, abs_tol=bound) for pair in zip(own, results[CPU], strict=True)):
            raise SystemExit(f"The results disagree. {name}: {own}; {CPU}: {results[CPU]}")


def contenders_for(stack: contextlib.ExitStack, workload: str) -> dict[str, Callable[[int], list[float]]]:
    torch.compiler.reset()
    # Otherwise one workload's sizes would make another's seem to vary.
    testing.forget_programs()
    places = PLACES | COMPILING_PLACES | ONE_LAUNCH_PLACES
    contenders = {name: repeated_torch_step(place, workload) for name, place in places.items()}
    contenders[JAX] = repeated(jax_contenders.jit_step(torch_models.build(workload)))
    contenders[JAX_HERE] = repeated(jax_contenders.on_our_plugin_step(workload))
    results = {name: steps(CHECKED_STEPS) for name, steps in contenders.items()}
    others = [name for name in peers.installed() if name != peers.TORCH_TPU_STRICT]
    for name, (steps, _) in peers.start(stack, others, repeated_torch_step, workload).items():
        contenders[name], results[name] = steps, steps(CHECKED_STEPS - 1)
    check_results(results)
    _C.settle()  # A program that compiles in the background would take a core.
    return contenders


def measure(workload: str, rounds: int) -> dict[str, list[float]]:
    with contextlib.ExitStack() as stack:
        contenders = contenders_for(stack, workload)
        interleave(contenders, 0)
        counts = {name: math.ceil(TURN_SECONDS / seconds_for(steps)) for name, steps in contenders.items()}
        seconds = interleave({name: functools.partial(contenders[name], counts[name]) for name in counts}, rounds)
        each_step = {name: [time / counts[name] for time in times] for name, times in seconds.items()}
        print_table(each_step, "ms", [JAX_HERE, JAX, CPU])
        strict, fused = (
            statistics.median(memory.added_bytes(contenders[name]) for _ in range(5)) for name in (STRICT, FUSED)
        )
        print(f"  Memory that a step adds: {fused / 1e6:.2f} MB in DeferAndFuse, {strict / 1e6:.2f} MB in Strict")
    return each_step


def run(rounds: int, workloads: Sequence[str] = NAMES) -> None:
    medians = {pair: {} for pair in COMPARED}
    for workload in workloads:
        print(f"steps: {workload}")
        seconds = measure(workload, rounds)
        for ours, theirs in COMPARED:
            ratios = [x / y for x, y in zip(seconds[ours], seconds[theirs], strict=True)]
            medians[ours, theirs][workload] = statistics.median(ratios)
    for (ours, theirs), ratios in medians.items():
        listed = ", ".join(f"{workload} {ratio:.2f}" for workload, ratio in ratios.items())
        print(f"{ours} against {theirs}: geometric mean {statistics.geometric_mean(ratios.values()):.2f}; {listed}")
