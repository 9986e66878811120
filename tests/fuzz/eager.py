"""The lines that make, read and drop tensors, switch modes, and take one step."""

import contextlib

import torch

from tests.fuzz import steps, values
from tests.fuzz.choices import GRAIN, Choices
from tests.fuzz.comparison import expect
from tests.fuzz.run import UndefinedError, require

FLOATS = [torch.float32, torch.bfloat16, torch.float32, torch.float16]
MAKERS = {
    "input": (values.whole_numbers, [torch.float32]),
    "parameter": (values.whole_numbers, [torch.float32]),
    "whole_numbers": (values.whole_numbers, steps.DTYPES),
    "extremes": (values.extremes, FLOATS),
    "bit_patterns": (values.bit_patterns, [*FLOATS, torch.uint8, torch.int32]),
}
MODES = [mode.name for mode in torch.tpu.EagerMode]


def make(run, line, choices):
    function, dtypes = MAKERS[line.name]
    run.create(function(run.shape, choices.choice(dtypes), choices.below(GRAIN)), line.name == "parameter")


def reorder(run, _, choices):
    """Uploads a tensor again, with its dimensions in another order in the device's memory."""
    place = run.recent(choices, lambda x: x.dim() > 1 and x.is_contiguous() and not values.has_invalid_bools(x))
    x = run.tpu.tensors[place].data
    require(not x.is_neg() and x.nbytes == x.untyped_storage().nbytes())
    with torch.tpu.LayoutContext(torch.tpu.TpuLayout(choices.permutation(x.dim()))):
        x.copy_(x.cpu())


def read(run, _, choices):
    place = run.recent(choices, lambda x: not values.has_invalid_bools(x))
    x, seen = run.cpu.tensors[place], run.tpu.tensors[place].detach().cpu()
    run.storages.compare(x, run.tpu.tensors[place])
    is_same = seen.shape == x.shape and ((seen == x) | (seen.isnan() & x.isnan())).all()
    expect(is_same, "values", f"read {seen.tolist()}, not {x.tolist()}")


def drop(run, _, choices):
    place = choices.below(len(run.cpu.tensors))
    require(len(run.cpu.tensors) > 1)
    del run.cpu.tensors[place], run.tpu.tensors[place]


def switch_mode(run, line, _):
    run.modes.enter_context(torch.tpu.set_eager_mode(torch.tpu.EagerMode[line.name]))


def second_operand(run, choices, name, x):
    """Mostly one of the same shape and dtype, which is made if there is none."""
    may_convert = name not in steps.MOVING
    if may_convert and choices.one_in(8):
        return run.recent(choices)
    dtype = choices.choice(steps.DTYPES) if may_convert and choices.one_in(8) else x.dtype
    with contextlib.suppress(UndefinedError):
        return run.recent(
            choices, lambda y: (y.shape, y.dtype) == (x.shape, dtype) and y is not x and steps.is_defined(name, x, y)
        )
    return run.create(values.whole_numbers(x.shape, dtype, choices.below(GRAIN)))


def rounding_of(name, operands, has_gradient):
    """The size of the terms whose rounding the step's result may carry; None if it is exact."""
    if not all(map(values.is_short, operands)):
        require(all(map(values.is_moderate, operands)) or (name in steps.TAKING_EXTREMES and not has_gradient))
        require(not any(map(values.has_subnormals, operands)))
    elif name not in steps.ROUNDING:
        return None
    return 0 if name in steps.TAKING_EXTREMES else (1 + values.largest(operands)) ** 2


def take_step(run, line, choices):
    name, is_write = line.name, line.name in steps.WRITING
    first = run.recent(choices, steps.is_small)
    second = second_operand(run, choices, name, run.cpu.tensors[first]) if name in steps.BINARY else first
    x, y = run.cpu.tensors[first], run.cpu.tensors[second]
    operands = [x] if x is y else [x, y]
    for place in {first, second}:
        run.make_equal(place, in_bits=name in steps.READING_BITS)
    require(steps.is_defined(name, x, y))
    require(name in steps.NOT_READING or not any(map(values.has_invalid_bools, operands)))
    has_gradient = (x.requires_grad or y.requires_grad) and name not in steps.EAGER_ONLY
    if is_write and any(x.untyped_storage() is each.untyped_storage() for each in run.cpu.parameters):
        has_gradient &= choices.one_in(8)
    is_computing = name not in steps.MOVING or x.is_neg() or y.is_neg()
    rounding = rounding_of(name, operands, has_gradient) if is_computing else None
    may_differ = is_computing or any(map(run.storages.may_differ, operands))

    def step(state):
        given = [state.tensors[first], state.tensors[second]]
        if name in steps.EAGER_ONLY:
            given = [each.detach() for each in given]
        with torch.set_grad_enabled(has_gradient):
            return steps.STEPS[name](Choices(line.draws), *given)

    results = run.on_both(step, keeps_results=not is_write)
    # A step that raises an error may have written part of its results.
    for each in operands * is_write if results is None else results:
        if may_differ and (is_write or each.untyped_storage() is not x.untyped_storage()):
            run.storages.note_computed(each, rounding)
    run.counts["steps"] += 1


LINES = {
    **dict.fromkeys(MAKERS, make),
    **dict.fromkeys(MODES, switch_mode),
    **dict.fromkeys(steps.STEPS, take_step),
    "read": read,
    "reorder": reorder,
    "drop": drop,
}
