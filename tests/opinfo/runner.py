"""Checks cases in batches, since a compile costs far more than a sample, and singly to find which one is at fault."""

import contextlib
import dataclasses
import itertools
import warnings

from tests.opinfo.cases import Case
from tests.opinfo.compare import difference
from tests.opinfo.observe import Observed, Raised, observe
from tests.opinfo.reference import reference_for

BATCH_SIZE = 32


@dataclasses.dataclass(frozen=True)
class Verdict:
    case: Case
    failure: str | None = None
    missing_op: str | None = None
    notes: tuple[str, ...] = ()

    def __str__(self):
        head = f"{self.case.entry.name} {self.case.dtype_name}"
        return f"{head}: missing {self.missing_op}" if self.missing_op else f"{head} {self.case}: {self.failure}"


@contextlib.contextmanager
def quiet():
    """The samples use deprecated forms on purpose."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def check(cases, device, batch_size=BATCH_SIZE, before_run=lambda cases: None):
    """Lazily yields a Verdict for each case that the CPU supports."""
    references = filter(None, map(reference_for, cases))
    if not device.reads_values:
        batch_size = 1
    while batch := list(itertools.islice(references, batch_size)):
        # An error may surface only at a later read, where it could not be told from its neighbours'.
        for reference in batch:
            if isinstance(reference.outcome, Raised):
                yield from _run([reference], device, before_run)
        yield from _attribute([each for each in batch if isinstance(each.outcome, Observed)], device, before_run)


def _attribute(references, device, before_run):
    verdicts = _run(references, device, before_run)
    passed_alone = []
    found_fault = False
    for reference, verdict in zip(references, verdicts, strict=True):
        if not verdict.failure or verdict.missing_op or len(references) == 1:
            yield verdict
            continue
        (alone,) = _run([reference], device, before_run)
        if alone.failure:
            found_fault = True
            yield alone
        else:
            passed_alone.append(reference)

    if not passed_alone:
        return
    if found_fault:
        # They may have suffered from that fault, or have another that needs company.
        yield from _attribute(passed_alone, device, before_run)
    else:
        failures = {verdict.case: verdict.failure for verdict in verdicts}
        yield from (Verdict(each.case, f"only in a batch: {failures[each.case]}") for each in passed_alone)


def _run(references, device, before_run):
    if not references:
        return []
    before_run([reference.case for reference in references])
    with device.active():
        outcomes = [observe(reference.case, device.name, device.prepared) for reference in references]
        try:
            if device.reads_values:
                device.synchronize()
                outcomes = [each.on_cpu() if isinstance(each, Observed) else each for each in outcomes]
        except Exception as error:
            outcomes = [Raised.of(error) if isinstance(each, Observed) else each for each in outcomes]
    return [_judge(reference, outcome, device) for reference, outcome in zip(references, outcomes, strict=True)]


def _judge(reference, outcome, device):
    missing_op = outcome.missing_op if isinstance(outcome, Raised) else None
    if missing_op and outcome != reference.outcome:
        return Verdict(reference.case, str(outcome), missing_op)
    notes = []
    failure = difference(reference, outcome, device, notes)
    return Verdict(reference.case, failure, notes=tuple(notes))
