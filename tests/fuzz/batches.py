"""What each process of the fuzzer does with its seeds."""

import collections
import functools
import warnings

from tests.fuzz import programs


def failure_of(program):
    try:
        programs.check(program)
    except Exception as error:
        return error
    return None


def fails_with(kind, program):
    return type(failure_of(program)) is kind


def check_batch(seeds):
    warnings.simplefilter("ignore")
    totals = collections.Counter(programs=len(seeds))
    for seed in seeds:
        program = programs.generate(seed)
        try:
            for counts in programs.check(program):
                totals.update(counts, runs=1)
        except Exception as error:
            totals["mismatches"] += 1
            program = programs.shrink(program, functools.partial(fails_with, type(error)))
            print(f"seed {seed}: check({program})\n{failure_of(program) or error!r}\n", flush=True)
    return totals
