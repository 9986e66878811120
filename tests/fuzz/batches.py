"""What each process of the fuzzer does with its seeds."""

import collections
import faulthandler
import functools
import sys

from tests.fuzz import programs, regions
from tests.fuzz.check import check
from tests.fuzz.comparison import MismatchError


def failure_of(program):
    try:
        check(program)
    except Exception as error:
        return error
    return None


def kind_of(error):
    return error.args[0] if isinstance(error, MismatchError) else type(error)


def fails_with(kind, program):
    return kind_of(failure_of(program)) == kind


def check_batch(seeds):
    faulthandler.enable(sys.__stderr__)
    regions.forget()
    totals = collections.Counter(programs=len(seeds))
    for seed in seeds:
        program = programs.generate(seed)
        try:
            totals.update(check(program))
        except Exception as error:
            totals["mismatches"] += 1
            program = programs.shrink(program, functools.partial(fails_with, kind_of(error)))
            print(f"seed {seed}: check({program})\n{failure_of(program) or error!r}\n", flush=True)
    return totals
