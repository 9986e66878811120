"""The sweep's results, as lines and as totals."""

import collections
import dataclasses

MOST_WANTED = 30
# Kept out of the figures for PyTorch's op databases.
APART = ("extra", "module", "optimizer")


@dataclasses.dataclass
class Result:
    """Of one entry in one dtype. With no cases, the CPU does not support it and it is not counted."""

    entry: str
    dtype: str
    cases: int = 0
    passed: int = 0
    failures: list[str] = dataclasses.field(default_factory=list)
    missing_ops: list[str] = dataclasses.field(default_factory=list)
    gaps: list[str] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    seconds: float = 0

    @property
    def unit(self):
        return self.entry, self.dtype

    def lines(self):
        if self.missing_ops:
            yield f"{self.entry} {self.dtype}: missing {', '.join(self.missing_ops)}"
        yield from (f"{self.entry} {self.dtype}: known gap: {reason}" for reason in self.gaps)
        yield from (f"{self.entry} {self.dtype}: {note}" for note in self.notes)
        yield from self.failures


def totals(results, dtypes):
    """Yields lines."""
    counted = [result for result in results if result.cases]
    wanted = collections.Counter(op for op, _ in {(op, each.entry) for each in counted for op in each.missing_ops})
    if len(wanted) > 1:
        ranked = sorted(wanted.items(), key=lambda item: (-item[1], item[0]))[:MOST_WANTED]
        names = ", ".join(f"{op.removeprefix('aten::')} {count}" for op, count in ranked)
        yield f"{len(wanted)} ops are missing; by entries held up: {names}"

    groups = collections.defaultdict(list)
    for result in sorted(counted, key=lambda result: dtypes.index(result.dtype)):
        family = result.entry.partition(".")[0]
        groups[f"{family} {result.dtype}" if family in APART else result.dtype].append(result)
    for title, group in sorted(groups.items(), key=lambda item: " " in item[0]):
        cases = sum(result.cases for result in group)
        if title == "errors":
            yield f"errors: {share(sum(result.passed for result in group), cases)} inputs raise the CPU's type"
            continue
        passed = sum(result.passed == result.cases for result in group)
        wrong = sum(bool(result.failures) for result in group)
        noted = sum(bool(result.notes) for result in group)
        missing = sum(bool(result.missing_ops) and not result.failures for result in group)
        yield (
            f"{title}: {share(passed, len(group))} entries pass; {wrong} wrong, {missing} miss an op, "
            f"{len(group) - passed - wrong - missing} known gaps; {cases} cases"
            + (f"; in {noted} entries the CPU is the less accurate" if noted else "")
        )


def share(part, whole):
    # Rounded down, so that a figure just short of a target does not print as the target.
    return f"{part}/{whole} ({1000 * part // whole / 10}%)"
