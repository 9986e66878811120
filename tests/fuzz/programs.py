"""Seeded random programs, which run on the device and on the CPU side by side, and shrink when they differ.

Their values are small whole numbers, so results must be equal. Only gradients, which ties divide, have a tolerance.
"""

import contextlib
import dataclasses
import random

import torch

from systolic import testing
from tests.fuzz.steps import EAGER_ONLY, GRAIN, OPS, STEPS, VIEWS, WRITES, Choices
from tests.support import counted

MOST_ELEMENTS = 20_000
REFUSALS = (RuntimeError, IndexError, ValueError, ZeroDivisionError)
SHAPES = [("n", 6), (2, "n", 3), ("n", "n"), (3, 2, "n")]
MODES = ["DEFER_AND_FUSE"] * 10 + [mode.name for mode in torch.tpu.EagerMode]


@dataclasses.dataclass(frozen=True)
class Line:
    """A step, or several that feed each other within one compiled function. Otherwise read, drop, grad or a mode."""

    names: tuple[str, ...]
    draws: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Program:
    shape: tuple[int | str, ...]
    lengths: tuple[int, ...]
    is_padded: bool
    has_gradients: bool
    lines: tuple[Line, ...]


def generate(seed):
    rng = random.Random(seed)
    has_gradients, compiles = rng.random() < 0.3, rng.random() < 0.05

    def step_name(is_plain):
        names = rng.choice([VIEWS, VIEWS, OPS, OPS, WRITES])
        return rng.choice([name for name in names if not is_plain or name not in EAGER_ONLY])

    def names():
        if rng.random() < 0.8:
            return (step_name(has_gradients),)
        return (rng.choice(["read", "drop", "drop", rng.choice(MODES), "grad" if has_gradients else "drop"]),)

    all_names = [(rng.choice(MODES),), *(names() for _ in range(rng.randint(6, 20)))]
    if compiles:
        all_names.insert(rng.randint(1, 5), tuple(step_name(True) for _ in range(rng.randint(2, 6))))
    all_names += [("grad",)] * has_gradients
    lines = tuple(Line(each, tuple(rng.randrange(GRAIN) for _ in range(8))) for each in all_names)
    lengths = rng.sample([2, 6, 12, 18, 30, 128, 132], rng.choice([1, 1, 2, 3]))
    return Program(rng.choice(SHAPES), tuple(lengths), rng.random() < 0.6, has_gradients, lines)


def overlaps_itself(x):
    span = x.untyped_storage().nbytes() // x.element_size()
    return torch.arange(span).as_strided(x.shape, x.stride(), x.storage_offset()).unique().numel() < x.numel()


def can_be_traced(x):
    """PyTorch's tracer refuses some views on any device. Autograd disowns one of a split once its base is written."""
    with contextlib.suppress(RuntimeError):
        x.grad_fn  # noqa: B018 - raises for such a view
        return not overlaps_itself(x) and not x.is_neg()
    return False


def apply(names, draws, x, y):
    for name in names:
        result = STEPS[name](Choices(draws), x, y)
        if name in OPS:
            # Small numbers keep sums exact. One layout on both sides keeps later views, and as_strided, alike.
            x = result.clamp(-8, 8).clone(memory_format=torch.contiguous_format)
        elif name in VIEWS:
            x = result
    return x


@torch.no_grad()
def assert_equal(pair):
    torch.testing.assert_close(pair[1].cpu(), pair[0], rtol=0, atol=0)


class Run:
    """A program at one length. It holds pairs of tensors: the CPU's, and the device's."""

    def __init__(self, program, length, functions):
        shape = [length if size == "n" else size for size in program.shape]
        first = torch.randint(-3, 4, shape, generator=torch.Generator().manual_seed(length)).float()
        padded_dims = [dim for dim, size in enumerate(program.shape) if size == "n"]
        self.leaves = (first, testing.upload_padded(first, padded_dims) if program.is_padded else first.to("tpu"))
        self.pairs = [tuple(x.requires_grad_().clone() if program.has_gradients else x for x in self.leaves)]
        self.functions, self.counts = functions, {"steps": 0, "gradients": 0, "compiled": 0}

    def take_steps(self, line, pair, other):
        """Leaves out those that the CPU refuses."""
        (x, y), taken = (pair[0], other[0]), []
        if len(line.names) > 1:
            y, other = x, pair
        for name in line.names:
            with contextlib.suppress(*REFUSALS):
                if name not in WRITES or not overlaps_itself(x):
                    result = apply([name], line.draws, x, y)
                    if result.numel() <= MOST_ELEMENTS and result.dim() <= 5:
                        x = result
                        taken.append(name)
        function = apply
        if len(line.names) > 1 and can_be_traced(pair[0]):
            function = self.functions.setdefault(line, torch.compile(apply, backend="tpu"))
            self.counts["compiled"] += bool(taken)
        on_device = function(tuple(taken), line.draws, pair[1], other[1])
        self.counts["steps"] += len(taken)
        if set(taken) - set(WRITES):
            self.pairs.append((x, on_device))

    def compare_gradients(self, pair):
        weights = torch.arange(pair[0].numel()).view(pair[0].shape) % 3 + 1.0
        try:
            (expected,) = torch.autograd.grad(pair[0], self.leaves[0], weights, retain_graph=True)
        except RuntimeError:
            return
        try:
            (actual,) = torch.autograd.grad(pair[1], self.leaves[1], weights.to("tpu"), retain_graph=True)
        except RuntimeError as error:
            # A compiled graph saves other tensors than eager mode does, and may give their memory away.
            if self.counts["compiled"] and any(text in str(error) for text in ("inplace operation", "donated buffers")):
                return
            raise
        torch.testing.assert_close(actual.cpu(), expected, rtol=1e-5, atol=1e-5 * (1 + expected.abs().max().item()))
        self.counts["gradients"] += 1

    def follow(self, line, modes):
        choices = Choices(line.draws[::-1])
        recent, place = -1 - choices.below(min(len(self.pairs), 4)), choices.below(len(self.pairs))
        match line.names[0]:
            case "read":
                assert_equal(self.pairs[place])
            case "drop":
                del self.pairs[place : place + (len(self.pairs) > 1)]
            case "grad":
                self.compare_gradients(self.pairs[recent])
            case mode if mode in MODES:
                modes.enter_context(torch.tpu.set_eager_mode(torch.tpu.EagerMode[mode]))
            case _:
                self.take_steps(line, self.pairs[recent], self.pairs[place])


def check(program):
    """Raises if the device differs from the CPU. Returns, for each length, how much was compared."""
    torch.tpu.init()
    testing.forget_programs()
    if any(len(line.names) > 1 for line in program.lines):
        torch.compiler.reset()
    functions, counts = {}, []
    with counted() as growth:
        for length in program.lengths:
            run = Run(program, length, functions)
            with contextlib.ExitStack() as modes:
                for line in program.lines:
                    run.follow(line, modes)
                torch.tpu.synchronize()
                for pair in run.pairs:
                    assert_equal(pair)
            counts.append(run.counts)
    assert growth["padding_faults"] == 0
    return counts


def simpler(program):
    def each_without_one(items):
        return [items[:place] + items[place + 1 :] for place in reversed(range(len(items)))]

    changes = [{"lengths": lengths} for lengths in each_without_one(program.lengths) if lengths]
    changes += [{"lines": lines} for lines in each_without_one(program.lines)]
    for place, line in enumerate(program.lines):
        shorter = [Line(names, line.draws) for names in each_without_one(line.names) if names]
        changes += [{"lines": (*program.lines[:place], each, *program.lines[place + 1 :])} for each in shorter]
    changes += [{flag: False} for flag in ("is_padded", "has_gradients") if getattr(program, flag)]
    return [dataclasses.replace(program, **change) for change in changes]


def shrink(program, fails):
    """A program that still fails, from which nothing more can be taken."""
    while smaller := next(filter(fails, simpler(program)), None):
        program = smaller
    return program
