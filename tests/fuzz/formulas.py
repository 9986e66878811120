"""Random formulas over extreme values, which a compiler must not change by more than rounding."""

import functools
import operator
import random

import torch

from tests.fuzz import values
from tests.fuzz.comparison import expect
from tests.fuzz.regions import compile_anew

SHAPE = (128, 4)
CONSTANTS = [each for each in values.EXTREMES if each < 1e38]
EXACT = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "maximum": torch.maximum,
    "where": lambda x, y, mask: torch.where(mask, x, y),
    "masked": lambda x, mask: x * mask,
    "masked_fill": lambda x, mask, number: x.masked_fill(mask, -number),
    "neg": torch.neg,
    "abs": torch.abs,
    "relu": torch.relu,
    "amax": lambda x: x.amax(-1, keepdim=True).expand(SHAPE),
    "bfloat16": lambda x: x.bfloat16().float(),
}
ROUNDING = {
    "/": operator.truediv,
    "pow": torch.pow,
    "square": torch.square,
    "sqrt": torch.sqrt,
    "rsqrt": torch.rsqrt,
    "reciprocal": torch.reciprocal,
    "exp": torch.exp,
    "log": torch.log,
    "tanh": torch.tanh,
    "softmax": lambda x: x.softmax(-1),
}
FUNCTIONS = EXACT | ROUNDING
# Of two zeros, these may choose either.
CHOOSING = ["maximum", "relu", "amax"]
ARITHMETIC = ["+", "-", "*", "/"]


def generate(rng, depth, constants):
    """A name of an input, a number, or a tuple of a function's name and its arguments."""
    if depth == 0:
        return rng.choice("abc")
    name = rng.choice(ARITHMETIC if rng.random() < 0.5 else list(FUNCTIONS))
    operands = [generate(rng, depth - 1, constants)]
    if name in ARITHMETIC and rng.random() < 0.4:
        operands.append(rng.choice(constants))
    elif name in (*ARITHMETIC, "maximum", "where", "pow"):
        operands.insert(rng.randrange(2), generate(rng, rng.randrange(depth), constants))
    operands += {"where": ["mask"], "masked": ["mask"], "masked_fill": ["mask", rng.choice(constants)]}.get(name, [])
    return (name, *operands)


def evaluate(formula, inputs, disturb=None):
    if not isinstance(formula, tuple):
        return inputs[formula] if isinstance(formula, str) else formula
    result = FUNCTIONS[formula[0]](*[evaluate(each, inputs, disturb) for each in formula[1:]])
    return disturb(formula[0], result) if disturb else result


def evaluate_all(formulas, inputs):
    return [evaluate(each, inputs) for each in formulas]


def well_defined(formula, inputs, expected):
    """The elements that depend neither on the last digits of what rounds, nor on subnormals, which XLA flushes."""
    noise = functools.partial(torch.randn, SHAPE, generator=torch.Generator().manual_seed(0))
    is_defined = torch.ones(SHAPE, dtype=torch.bool)
    mixes_rows = "amax" in str(formula) or "softmax" in str(formula)

    def disturb(direction, name, x):
        is_normal = ~((x.abs() < 2**-126) & (x != 0))
        is_defined.logical_and_(is_normal.all(-1, keepdim=True) if mixes_rows else is_normal)
        if name in CHOOSING:
            return torch.where(x == 0, direction * 0, x)
        return x * (1 + 2**-19 * (direction if direction.dim() == 0 else noise())) if name in ROUNDING else x

    for direction in (*torch.tensor([0.0, 1.0, -1.0]), noise(), noise(), noise()):
        disturbed = evaluate(formula, inputs, functools.partial(disturb, direction))
        is_defined &= torch.isclose(disturbed, expected, 3e-4, 0, equal_nan=True)
    return is_defined


def check(run, line, _):
    """Runs a formula for each inner line, all in one program unless the mode is Strict."""
    inputs = {name: values.extremes(SHAPE, torch.float32, seed) for seed, name in enumerate("abc")}
    inputs["mask"] = values.whole_numbers(SHAPE, torch.float32, 3) > -1
    # Few distinct constants, and equal inputs, let terms cancel.
    for name in "bc":
        inputs[name][:32] = inputs["a"][:32]
    rngs = [random.Random(str(each.draws)) for each in line.inner]
    formulas = tuple(generate(rng, rng.randint(1, 4), rng.sample(CONSTANTS, 2)) for rng in rngs)
    function = compile_anew(evaluate_all) if line.name == "compiled_formulas" else evaluate_all
    results = function(formulas, {name: x.to("tpu") for name, x in inputs.items()})
    torch.tpu.synchronize()
    for formula, result in zip(formulas, results, strict=True):
        expected, actual = evaluate(formula, inputs), result.cpu()
        is_wrong = ~torch.isclose(actual, expected, 1e-3, 2**-126, equal_nan=True)
        if is_wrong.any():
            is_wrong &= well_defined(formula, inputs, expected)
            given = {name: x[is_wrong][:3].tolist() for name, x in inputs.items()}
            details = f"{formula} of {given} is {actual[is_wrong][:3].tolist()}, not {expected[is_wrong][:3].tolist()}"
            expect(not is_wrong.any(), "formula", details)
    run.counts["formulas"] += len(formulas)


LINES = {"formulas": check, "compiled_formulas": check}
