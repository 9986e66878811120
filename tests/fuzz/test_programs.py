"""The first seeds of `make fuzz`, and proof that the fuzzer can find and shrink faults."""

import functools
import random

import pytest
import torch

from tests.fuzz import batches, check, programs, steps
from tests.fuzz.programs import Line, Program


@pytest.mark.parametrize("first", [0, 50])
def test_programs_match_the_cpu(first):
    counts = batches.check_batch(range(first, first + 50))
    assert counts["mismatches"] == 0
    assert all(counts[name] for name in ("steps", "gradients", "updates", "compiled", "formulas", "failures", "errors"))
    assert counts["replays"]


@pytest.mark.parametrize("seed", range(4))
def test_training_loops_match_the_cpu(seed):
    program = Program(("n", 6), (4,), False, (programs.line(random.Random(seed), "training_loop"),))
    assert check.check(program)["loops"] == 1


def program_of(*names, lengths=(4,), is_padded=False):
    return Program(("n", 6), lengths, is_padded, tuple(Line(name, (0,)) for name in names))


def written_with_a_neighbour(x):
    x.data.as_strided((1,), (1,), 0).add_(1)
    return x.zero_()


def refused(x):
    raise ValueError


@pytest.mark.parametrize(
    ("aspect", "name", "faulty"),
    [
        ("values", "clone", lambda x: x + 1),
        ("values", "zero_", written_with_a_neighbour),
        ("strides", "clone", lambda x: x.t().contiguous().t()),
        ("aliasing", "detach", lambda x: x.clone().as_strided(x.shape, x.stride(), x.storage_offset())),
        ("version", "zero_", lambda x: (x.data.zero_(), x)[1]),
        ("error", "clone", refused),
    ],
)
def test_a_planted_fault_is_found(monkeypatch, aspect, name, faulty):
    program, sound = program_of("input", "slice" if name == "zero_" else "read", name), steps.STEPS[name]
    assert batches.failure_of(program) is None
    monkeypatch.setitem(steps.STEPS, name, lambda rng, x, y: sound(rng, x, y) if x.is_cpu else faulty(x))
    assert batches.kind_of(batches.failure_of(program)) == aspect


def test_a_planted_fault_is_shrunk(monkeypatch):
    monkeypatch.setitem(steps.STEPS, "clone", lambda rng, x, _: x + torch.tensor(x.is_cpu))
    program = program_of("DEFER_AND_FUSE", "input", "flip", "clone", "mul_", lengths=(2, 6), is_padded=True)
    shrunk = programs.shrink(program, functools.partial(batches.fails_with, "values"))
    assert shrunk == program_of("input", "clone", lengths=(2,))
    assert eval(repr(shrunk)) == shrunk
