"""Times contenders in turns, so that a busy machine slows them alike, and prints them side by side."""

import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence

WARM_UP_ROUNDS = 3
# Long enough for the last contender's threads to stop spinning.
REST_SECONDS = 0.03
UNITS = {"s": 1.0, "ms": 1e3, "us": 1e6}


def seconds_for(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def turns(names: Sequence[str], rounds: int) -> Iterator[str]:
    """Every other round goes backwards, so that nobody always follows the same contender and its spinning threads."""
    for number in range(rounds):
        yield from reversed(names) if number % 2 else names


def interleave(
    contenders: Mapping[str, Callable[[], object]], rounds: int, warm_up: int = WARM_UP_ROUNDS
) -> dict[str, list[float]]:
    """Each contender's seconds in each round. A contender waits for its own work before it returns."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for name in turns(list(contenders), warm_up + rounds):
        time.sleep(REST_SECONDS)
        seconds[name].append(seconds_for(contenders[name]))
    return {name: times[warm_up:] for name, times in seconds.items()}


def spread(values: Sequence[float], suffix: str) -> str:
    if len(values) == 1:
        return f"{values[0]:.2f}{suffix}"
    low, median, high = statistics.quantiles(values, method="inclusive")
    return f"{median:.2f}{suffix} ({low:.2f}-{high:.2f})"


def ratio(times: Sequence[float], baseline: Sequence[float]) -> str:
    return spread([ours / theirs for ours, theirs in zip(times, baseline, strict=True)], "x")


def print_table(seconds: Mapping[str, Sequence[float]], unit: str, baselines: Sequence[str]) -> None:
    rows = [["", "time", *(f"against {baseline}" for baseline in baselines)]]
    for name, times in seconds.items():
        ratios = ["" if name == baseline else ratio(times, seconds[baseline]) for baseline in baselines]
        rows.append([name, spread([each * UNITS[unit] for each in times], f" {unit}"), *ratios])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  " + "   ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
