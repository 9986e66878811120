"""Follows a program's lines on the CPU and on the device."""

import collections
import contextlib
import warnings

import torch

from systolic import testing
from tests.fuzz import eager, failures, formulas, loops, regions, training
from tests.fuzz.choices import Choices
from tests.fuzz.comparison import expect
from tests.fuzz.run import Run, UndefinedError, attempt
from tests.support import counted

LINES = eager.LINES | training.LINES | regions.LINES | formulas.LINES | failures.LINES | loops.LINES


def follow(run, line):
    if line.name in failures.FAILURES:
        failures.fail(run, line, follow)
        return
    with contextlib.suppress(UndefinedError):
        # A step reads the draws from the front.
        LINES[line.name](run, line, Choices(line.draws[::-1]))


def check(program):
    """Raises if the device differs from the CPU. Returns how much was compared."""
    torch.tpu.init()
    # An earlier program that differed may have left an error behind.
    attempt(torch.tpu.synchronize)
    testing.forget_programs()
    counts = collections.Counter()
    # With donated buffers, whether `aot_eager` can run a backward pass twice depends on how it was first called.
    keeping_buffers = torch._functorch.config.patch(donated_buffer=False)
    with counted() as growth, warnings.catch_warnings(action="ignore"), keeping_buffers:
        for length in program.lengths:
            run = Run(program, length)
            with run.modes:
                for line in program.lines:
                    follow(run, line)
                torch.tpu.synchronize()
                run.compare_all()
            counts += run.counts
    expect(growth["padding_faults"] == 0, "padding", "it leaked into a result")
    return counts
