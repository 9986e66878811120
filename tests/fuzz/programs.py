"""Seeded random programs, as plain data, and how they shrink."""

import dataclasses
import random

from tests.fuzz import steps
from tests.fuzz.choices import GRAIN
from tests.fuzz.eager import MODES
from tests.fuzz.failures import FAILURES

SHAPES = [("n", 6), (2, "n", 3), ("n", "n"), (3, 2, "n")]
# Programs with consecutive seeds draw their compiled regions from a common few.
SEEDS_PER_POOL, REGIONS_PER_POOL = 100, 5
# After transpose_, Dynamo may still give the old shape. With aot_eager, full has another version after the first call.
TRACEABLE = [name for name in steps.STEPS if name not in {*steps.EAGER_ONLY, "transpose_", "full_out"}]
TRACEABLE_MOVES = [name for name in TRACEABLE if name in steps.MOVING]


@dataclasses.dataclass(frozen=True)
class Line:
    """`check.LINES` gives the names their meaning. A compiled region, a failing step and formulas have inner lines."""

    name: str
    draws: tuple[int, ...]
    inner: tuple["Line", ...] = ()

    def __repr__(self):
        return f"Line({self.name!r}, {self.draws}{f', {self.inner}' if self.inner else ''})"


@dataclasses.dataclass(frozen=True)
class Program:
    """It runs once for each of the lengths, which stand for "n" in the shape of the tensors that it starts from."""

    shape: tuple[int | str, ...]
    lengths: tuple[int, ...]
    is_padded: bool
    lines: tuple[Line, ...]


def line(rng, name, inner=()):
    return Line(name, tuple(rng.randrange(GRAIN) for _ in range(12)), tuple(inner))


def any_step(rng):
    tables = [steps.VIEWS, steps.MOVES, steps.OPS, steps.MOVING_WRITES, steps.WRITES]
    return rng.choice(list(rng.choices(tables, [4, 1, 3, 2, 3])[0]))


def region(rng):
    if rng.random() < 0.15:
        names = [rng.choice(["dtype", rng.choice(TRACEABLE_MOVES), rng.choice(TRACEABLE_MOVES)]) for _ in range(5)]
        return line(rng, "compiled_moves", [line(rng, name) for name in names])
    # These save their own inputs and results, or pass a gradient on as it is, so their graphs have much aliasing.
    plainest = ["add", "add", "clone", "multiply", "square", "relu"]
    names = [rng.choice(plainest) if rng.random() < 0.4 else any_step(rng) for _ in range(6)]
    return line(rng, "compiled", [line(rng, name) for name in names if name in TRACEABLE][: rng.randint(1, 5)])


class Generator:
    """Each method gives a few lines. A program uses only some of them, so that what it uses meets often."""

    def __init__(self, seed, shares_regions):
        self.rng, self.seed, self.shares_regions = random.Random(f"lines {seed}"), seed, shares_regions

    def lines(self, *names):
        return [line(self.rng, name) for name in names]

    def steps(self):
        return self.lines(
            self.rng.choice(["read", "drop", "input"]) if self.rng.random() < 0.15 else any_step(self.rng)
        )

    def modes(self):
        return self.lines(self.rng.choice(MODES))

    def bits(self):
        names = ["dtype"] * 4 + ["bit_patterns", "extremes", "whole_numbers", "slice", "select"]
        return self.lines(self.rng.choice(names), self.rng.choice(list(steps.MOVING)))

    def autograd(self):
        names = ["backward"] * 4 + [
            "grad",
            "hook",
            "hook",
            "clip_gradients",
            "take_gradient",
            "predict",
            "optimize",
            "zero_grad",
        ]
        return self.lines(self.rng.choice(names))

    def training(self):
        return self.lines(
            *[name for name in ("zero_grad", "predict", "backward", "optimize") if self.rng.random() < 0.8]
        )

    def compiled(self):
        pool = f"{self.seed // SEEDS_PER_POOL} {self.rng.randrange(REGIONS_PER_POOL)}"
        call = region(random.Random(pool if self.shares_regions else self.seed))
        # A write may reach a tensor that the graph has saved, and a second round adds to the first one's gradients.
        after = self.lines(*[self.rng.choice(list(steps.WRITING))] * (self.rng.random() < 0.5), "backward")
        return self.rng.choice([[call], [call, *after], [call, *after], [call, *after] * 2])

    def replayed(self):
        names = [name for _ in range(self.rng.randint(1, 6)) if (name := any_step(self.rng)) in TRACEABLE]
        # A mask's result has a shape that depends on data, which a capture refuses.
        return [line(self.rng, "replayed", self.lines(*(name for name in names if name != "mask")))]

    def orders(self):
        return self.lines("reorder")

    def formulas(self):
        name = "compiled_formulas" if self.rng.random() < 0.1 else "formulas"
        return [line(self.rng, name, self.lines(*["formula"] * 4))]

    def failures(self):
        if self.rng.random() < 0.25:
            return self.lines("bad_index")
        inner = [each for _ in range(self.rng.randint(1, 3)) for each in self.rng.choice(self.within_failures)()]
        return [
            line(
                self.rng,
                self.rng.choice(list(FAILURES)),
                [each for each in inner if each.name not in ("read", "drop", "transpose_")],
            )
        ]

    def program(self, fuses):
        shares = {self.modes: 0.15, self.bits: 0.3, self.autograd: 0.4, self.training: 0.2, self.failures: 0.2}
        shares[self.compiled] = 0.25 if self.shares_regions else 0.1
        shares |= {self.replayed: 0.1, self.orders: 0.15}
        chosen = [method for method, share in shares.items() if self.rng.random() < share]
        self.within_failures = [self.steps, self.training, *[self.compiled] * (self.compiled in chosen)]
        trains = any(method in chosen for method in (self.autograd, self.training, self.failures))
        result = self.lines(*["DEFER_AND_FUSE"] * fuses, "input", *["parameter"] * 2 * trains)
        for _ in range(self.rng.randint(6, 16)):
            result += self.rng.choice(chosen)() if chosen and self.rng.random() < 0.4 else self.steps()
        result += self.lines(*["training_loop"] * (self.rng.random() < 0.02))
        return result + (self.formulas() if self.rng.random() < 0.2 else [])


def generate(seed):
    """Most programs have one shape and run in Strict, so that they find their ops compiled already."""
    rng = random.Random(seed)
    if rng.random() < 0.06:
        lengths = tuple(rng.sample([2, 6, 12, 18, 30, 128, 132], rng.choice([1, 2, 2, 3])))
        lines = Generator(seed, shares_regions=False).program(fuses=rng.random() < 0.85)
        return Program(rng.choice(SHAPES), lengths, rng.random() < 0.6, tuple(lines))
    return Program(SHAPES[0], (4,), False, tuple(Generator(seed, shares_regions=True).program(rng.random() < 0.3)))


def each_without_one(items):
    return [items[:place] + items[place + 1 :] for place in reversed(range(len(items)))]


def simpler(program):
    changes = [{"lengths": lengths} for lengths in each_without_one(program.lengths) if lengths]
    changes += [{"lines": lines} for lines in each_without_one(program.lines)]
    for place, each in enumerate(program.lines):
        shorter = [dataclasses.replace(each, inner=inner) for inner in each_without_one(each.inner)]
        changes += [{"lines": (*program.lines[:place], other, *program.lines[place + 1 :])} for other in shorter]
    changes += [{"is_padded": False}] * program.is_padded
    return [dataclasses.replace(program, **change) for change in changes]


def shrink(program, fails):
    """A program that still fails, from which nothing more can be taken."""
    while smaller := next(filter(fails, simpler(program)), None):
        program = smaller
    return program
