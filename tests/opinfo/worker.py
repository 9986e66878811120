"""The sweep's work: checks entries, one dtype at a time, and reports on each."""

import dataclasses
import faulthandler
import itertools

import torch

from tests.opinfo import catalog, known
from tests.opinfo.cases import ERRORS, USUAL_VARIANTS, VARIANTS, make_cases
from tests.opinfo.device import Device, multiply_as_the_cpu_does
from tests.opinfo.entry import DTYPES
from tests.opinfo.report import Result
from tests.opinfo.runner import BATCH_SIZE, check, quiet


def work(options, shard, shard_count, finished, crashed, send):
    """Checks this shard's units, which are (entry name, dtype name), except those in `finished`.

    Those in `crashed` run one case at a time. `send` gets (unit, what is about to run), and then the unit's Result.
    """
    faulthandler.enable()
    torch.set_num_threads(1)
    multiply_as_the_cpu_does()
    device = Device(options.device, options.mode)
    with quiet():
        units = itertools.product(_selected_entries(options), options.dtypes)
        # Dealt by entry and dtype alike, so that no worker gets all of a costly dtype.
        for position, (entry, dtype_name) in enumerate(units):
            unit = (entry.name, dtype_name)
            owner = sum(divmod(position, len(options.dtypes))) % shard_count
            if owner == shard and unit not in finished:
                send((unit, "while making samples"))
                batch_size = 1 if unit in crashed else BATCH_SIZE
                send(_check_unit(options, entry, dtype_name, device, batch_size, send))


def _selected_entries(options):
    for given, allowed in [(options.dtypes, [*DTYPES, ERRORS]), (options.variants or (), VARIANTS)]:
        if unknown := set(given) - set(allowed):
            raise SystemExit(f"{', '.join(sorted(unknown))}: expected some of {', '.join(allowed)}")
    selected = {}
    for pattern in options.names or ["*"]:
        if not (entries := catalog.matching(pattern)):
            raise SystemExit(f"no entry matches {pattern}")
        selected.update(dict.fromkeys(entries))
    return list(selected)[:: options.every]


def _check_unit(options, entry, dtype_name, device, batch_size, send):
    unit = (entry.name, dtype_name)

    def start_reference(case):
        send((unit, f"on the CPU in {case}"))
        return dataclasses.replace(case, padded=options.padded)

    def start_batch(cases):
        send((unit, f"in {cases[0]}" if len(cases) == 1 else f"in a batch from {cases[0]}"))

    cases = make_cases(
        entry,
        DTYPES.get(dtype_name),
        variants=options.variants or (USUAL_VARIANTS if device.reads_values else VARIANTS),
        max_samples=options.max_samples or None,
        only_sample=options.sample,
        seed=options.seed,
    )
    result = Result(*unit)
    for verdict in check(map(start_reference, cases), device, batch_size, start_batch):
        result.cases += 1
        if not verdict.failure:
            result.passed += 1
            result.notes += [f"{verdict.case}: the CPU is the less accurate: {note}" for note in verdict.notes]
        elif gaps := known.rows_for(verdict.case, known.Gap):
            result.gaps = sorted({*result.gaps, gaps[0].reason})
        elif verdict.missing_op:
            result.missing_ops = sorted({*result.missing_ops, verdict.missing_op})
        else:
            result.failures.append(str(verdict))
            # Error inputs are counted one by one, so all of them must run.
            if len(result.failures) == options.max_failures and dtype_name != ERRORS:
                break
    return result
