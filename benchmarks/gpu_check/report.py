"""Says in Markdown what the jobs have found so far."""

import json
import math
import statistics
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from benchmarks.gpu_check.jobs import FAILED, PASSED, TIMED_OUT, Job
from benchmarks.gpu_check.plan import COMPILED, EAGER, FUSED, INDUCTOR, JAX, REDUCED, REPLAYED, STRICT, Plan
from benchmarks.workloads import NAMES

_COLUMNS = (STRICT, FUSED, COMPILED, REDUCED, REPLAYED, JAX, EAGER, INDUCTOR)
# Ours, theirs, and the most that the ratio of their times should be on a GPU.
_TARGETS = ((COMPILED, JAX, 1.05), (FUSED, EAGER, 1.0))
# Of the first step's result from PyTorch's eager one, as a share of its largest element. The GPU's is for bfloat16.
_TOLERANCE_ON_HOST, _TOLERANCE_ON_GPU = 2e-3, 0.1
_LINES_OF_A_CHECK, _LINES_OF_A_FAILURE, _LINE_LENGTH = 90, 12, 300


def problems(plan: Plan) -> list[str]:
    """A speed that misses its target is not among them."""
    found = [f"{job.name}: {job.state}" for job in plan.jobs if job.state != PASSED]
    tolerance = _TOLERANCE_ON_HOST if plan.on_host else _TOLERANCE_ON_GPU
    for (workload, _), job in plan.steps.items():
        own, eager = _result(job), _result(plan.steps[workload, EAGER])
        if own and eager:
            bound = tolerance * max(map(abs, eager["first"]))
            pairs = zip(own["first"], eager["first"], strict=True)
            if wrong := [pair for pair in pairs if not math.isclose(*pair, abs_tol=bound)]:
                found.append(
                    f"{job.name}: its result has {wrong[0][0]:.4g} where eager PyTorch's has {wrong[0][1]:.4g}"
                )
    return found


def text(plan: Plan, seconds: float) -> str:
    facts, found = _result(plan.facts), problems(plan)
    sizes = "small sizes, in float32" if plan.on_host else "large sizes, in bfloat16"
    lines = [
        "# Systolic's check for a GPU",
        f"After {seconds:.0f} s, on {facts['machine'] if facts else 'a machine that could not be described'}.",
        "\n".join(f"- {each}" for each in found) or "Every part passed.",
        f"## Milliseconds a step, at {sizes}",
        f"Eager and Inductor are PyTorch's own, on {'the CPU' if plan.on_host else 'torch.cuda'}.",
        _table(plan, lambda _, result: f"{1e3 * result['seconds']:.3g}"),
        *_ratios(plan),
        "## The host's part",
        "Milliseconds until a step begins to wait for its result; and in brackets the programs that it launches.",
        _table(plan, _hosts_part),
    ]
    if facts and facts["peaks"]:

        def shares(workload: str, result: Any) -> str:
            pairs = zip(facts["work"][workload], facts["peaks"], strict=True)
            return ", ".join(f"{amount / result['seconds'] / peak:.0%}" for amount, peak in pairs)

        lines += [
            "## Shares of the card's peak",
            "First its bfloat16 FLOP/s; then its bandwidth, if the weights, buffers and inputs were each read once.",
            _table(plan, shares),
        ]
    for job in plan.jobs:
        if job.log.exists() and (job in plan.checks or job.state in (FAILED, TIMED_OUT)):
            count = _LINES_OF_A_CHECK if job in (plan.build, *plan.checks) else _LINES_OF_A_FAILURE
            lines += [f"## {job.name}: {job.state} after {job.seconds:.0f} s", _quoted(job, count)]
    return "\n\n".join(lines) + "\n"


def _result(job: Job) -> Any:
    """A job that crashes as it exits has still been timed."""
    return json.loads(job.result.read_text()) if job.result.exists() and job.result.stat().st_size else None


def _seconds(plan: Plan, workload: str, contender: str) -> float | None:
    result = _result(plan.steps[workload, contender])
    return result and result["seconds"]


def _hosts_part(_workload: str, result: Any) -> str:
    launches = f" ({result['launches']:g})" if "launches" in result else ""
    return f"{1e3 * result['seconds_to_issue']:.3g}{launches}"


def _row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _table(plan: Plan, cell: Callable[[str, Any], str]) -> str:
    rows = [_row(["Workload", *_COLUMNS]), _row(["---"] * (1 + len(_COLUMNS)))]
    for workload in plan.workloads:
        results = (_result(plan.steps[workload, contender]) for contender in _COLUMNS)
        rows.append(_row([workload, *(cell(workload, result) if result else "-" for result in results)]))
    return "\n".join(rows)


def _ratios(plan: Plan) -> Iterator[str]:
    for ours, theirs, most in _TARGETS:
        pairs = {name: (_seconds(plan, name, ours), _seconds(plan, name, theirs)) for name in plan.workloads}
        ratios = {name: own / other for name, (own, other) in pairs.items() if own and other}
        if not ratios:
            yield f"{ours} against {theirs}: not measured."
            continue
        mean = statistics.geometric_mean(ratios.values())
        is_judged = not plan.on_host and len(ratios) == len(NAMES)
        verdict = ("met" if mean <= most else "NOT MET") if is_judged else "for all the workloads on a GPU"
        listed = ", ".join(f"{name} {ratio:.2f}" for name, ratio in ratios.items())
        yield f"{ours} against {theirs}: geometric mean {mean:.2f} ({listed}). The target of {most} is {verdict}."


def _quoted(job: Job, count: int) -> str:
    """Indented, since no output can end such a block."""
    lines = job.log.read_text(errors="replace").splitlines()[-count:]
    return "\n".join(f"    {line[:_LINE_LENGTH]}" for line in lines)
