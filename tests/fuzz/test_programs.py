"""The first seeds of `make fuzz`, and proof that the fuzzer can find and shrink a fault."""

import pytest

from tests.fuzz import programs, steps

pytestmark = pytest.mark.filterwarnings("ignore:.*keeps recompiling", "ignore:Tensor.mT")


@pytest.mark.parametrize("first", range(0, 60, 10))
def test_programs_match_the_cpu(first):
    counts = [each for seed in range(first, first + 10) for each in programs.check(programs.generate(seed))]
    assert sum(each["steps"] for each in counts) > 40


def test_a_planted_fault_is_found_and_shrunk(monkeypatch):
    def fails(program):
        try:
            programs.check(program)
        except AssertionError:
            return True
        return False

    monkeypatch.setitem(steps.STEPS, "clone", lambda rng, x, _: x + x.is_cpu)
    lines = tuple(programs.Line((name,), (0,)) for name in ("DEFER_AND_FUSE", "flip", "clone", "add_"))
    program = programs.Program(("n", 6), (2, 6), True, False, lines)
    assert programs.shrink(program, fails) == programs.Program(("n", 6), (2,), False, False, lines[2:3])
