"""Compiled or captured functions of several steps, which return inputs, views and earlier results too."""

import contextlib
import dataclasses
import functools
import itertools
import types

import torch
from torch.utils._python_dispatch import _disable_current_modes

from tests.fuzz import values
from tests.fuzz.choices import GRAIN, Choices
from tests.fuzz.run import REFUSALS, UndefinedError, as_tuple, attempt, require
from tests.fuzz.steps import ROUNDING, STEPS, WRITING, is_defined, is_small

serial_numbers = itertools.count()


@dataclasses.dataclass(frozen=True)
class Region:
    """Each step has a name, draws, and the places of its operands among the inputs and the results so far."""

    steps: tuple[tuple[str, tuple[int, ...], int, int], ...]
    outputs: tuple[int, ...]

    @property
    def names(self):
        return {step[0] for step in self.steps}

    @property
    def is_traced_wrongly(self):
        """With `aot_eager` a write through unfold zeroes what lies between the windows.

        Its `eye` has version 0 in the first call, and 1 in later ones.
        """
        return "eye_out" in self.names or ("unfold" in self.names and not self.names.isdisjoint(WRITING))


def evaluate(steps, outputs, x, y):
    tensors = [x, y]
    for name, draws, first, second in steps:
        result = STEPS[name](Choices(draws), tensors[first], tensors[second])
        if name not in WRITING:
            tensors.extend(as_tuple(result))
    return tuple(tensors[place] for place in outputs)


def plan(lines, choices, x, y):
    """Tries the lines on x and y, which it may change, and leaves out those that the CPU refuses."""
    tensors, steps = [x, y], []
    for line in lines:
        picks = Choices(line.draws[::-1])
        first = len(tensors) - 1 - picks.below(min(len(tensors), 3))
        kinds = [(each.shape, each.dtype) for each in tensors]
        second = picks.choice([at for at, kind in enumerate(kinds) if at != first and kind == kinds[first]] or [first])
        if values.has_invalid_bools(tensors[first]) or values.has_invalid_bools(tensors[second]):
            continue
        with contextlib.suppress(*REFUSALS):
            if is_defined(line.name, tensors[first], tensors[second]):
                results = as_tuple(STEPS[line.name](Choices(line.draws), tensors[first], tensors[second]))
                if is_small(results[0]):
                    tensors += results * (line.name not in WRITING)
                    steps.append((line.name, line.draws, first, second))
                    # A later step could magnify its rounding.
                    if line.name in ROUNDING:
                        break
    others = [choices.below(len(tensors)) for _ in range(choices.below(3))]
    return Region(tuple(steps), (*others, len(tensors) - 1))


def compile_anew(function, backend="tpu"):
    """Dynamo keeps its graphs, and what it has learnt of sizes, by a function's code and name. So it gets a copy."""
    code = function.__code__.replace(co_name=f"{function.__name__}_{next(serial_numbers)}")
    return torch.compile(types.FunctionType(code, function.__globals__), backend=backend, fullgraph=True)


@functools.cache
def compiled(region, device, key):
    """Programs that give the same key share the function, since compiling it costs more than all else that they do."""
    function = compile_anew(evaluate, "tpu" if device == "tpu" else "aot_eager")
    return functools.partial(function, region.steps, region.outputs)


def forget():
    compiled.cache_clear()
    torch.compiler.reset()


def choose_input(run, choices, other_storage):
    """The line's own draws say what kind of tensor it takes, so that one compiled function serves many programs."""

    def kind_of(x):
        return x.shape, x.stride(), x.storage_offset(), x.dtype, x.requires_grad, x._is_view(), x.is_neg()

    needs_gradient, is_transposed, seed = not choices.one_in(3), choices.one_in(6), choices.below(GRAIN)
    fresh = values.whole_numbers(run.shape, torch.float32, seed)
    fresh = fresh.mT.clone(memory_format=torch.contiguous_format).mT.clone() if is_transposed else fresh
    wanted = kind_of(fresh.detach().requires_grad_(needs_gradient))
    with contextlib.suppress(UndefinedError):
        place = run.recent(
            Choices((seed,)), lambda x: kind_of(x) == wanted and x.untyped_storage() is not other_storage
        )
        run.make_equal(place)
        require(values.is_short(run.cpu.tensors[place]))
        return place
    return run.create(fresh, is_parameter=needs_gradient)


def stand_in_for(x):
    leaf = x.detach().clone().requires_grad_(x.requires_grad)
    return leaf if x.is_leaf else leaf.clone()


def without_hidden_bases(results, inputs):
    """The device, like Inductor, returns a view of a tensor that the graph keeps to itself as no view at all."""
    shown = {id(x) for x in (*results, *inputs)}
    plain = {id(x): x.detach() for x in results if x._is_view() and id(x._base) not in shown and not x.requires_grad}
    return tuple(plain.get(id(x), x) for x in results)


def call(run, line, choices):
    if line.name == "compiled_moves":
        dtype = choices.choice([torch.bfloat16, torch.float16, torch.float32])
        first, second = (run.create(values.bit_patterns(run.shape, dtype, choices.below(GRAIN))) for _ in range(2))
    else:
        first = choose_input(run, choices, None)
        second = choose_input(run, choices, run.cpu.tensors[first].untyped_storage())
    inputs = [run.cpu.tensors[first], run.cpu.tensors[second]]
    region = plan(line.inner, choices, *map(stand_in_for, inputs))
    require(region.steps)
    key = (run.program.shape, run.program.lengths, line)
    # Dynamo does not compile under the mode that records the CPU's history for a step that is to fail.
    is_cpu_eager = region.is_traced_wrongly or run.postponed is not None
    # With dynamic shapes, `aot_eager` gives a view of a dtype view the input's dtype.
    is_cpu_eager |= "dtype" in region.names and len(run.program.lengths) > 1
    if is_cpu_eager:
        with _disable_current_modes():
            require(not attempt(compiled(region, "cpu", key), *map(stand_in_for, inputs))[1])

    def call_on(state):
        given = state.tensors[first], state.tensors[second]
        if state is run.cpu and is_cpu_eager:
            return evaluate(region.steps, region.outputs, *given)
        results = compiled(region, state.device, key)(*given)
        return without_hidden_bases(results, given) if state is run.cpu else results

    touched = [*inputs, *(run.on_both(call_on, keeps_results=True, compares_metadata=not is_cpu_eager) or ())]
    is_exact = region.names.isdisjoint(ROUNDING) and all(map(values.is_short, touched))
    for x in touched if line.name == "compiled" else ():
        run.storages.note_computed(x, None if is_exact else 1 + values.largest([x]), is_whole=True)
    if is_cpu_eager and run.postponed is None:
        run.restart()
    run.counts["compiled"] += 1


def replay(run, line, choices):
    """The device captures the steps, replays them, and replays them again from the same start."""
    first = choose_input(run, choices, None)
    second = choose_input(run, choices, run.cpu.tensors[first].untyped_storage())
    inputs = [run.cpu.tensors[first].data, run.cpu.tensors[second].data]
    region = plan(line.inner, choices, *map(torch.clone, inputs))
    require(region.steps)

    def call_on(state):
        given = state.tensors[first].data, state.tensors[second].data
        if state is run.cpu:
            return tuple(map(torch.clone, evaluate(region.steps, region.outputs, *given)))
        graph, start = torch.tpu.TPUGraph(), [x.untyped_storage().clone() for x in given]
        with torch.tpu.graph(graph):
            results = evaluate(region.steps, region.outputs, *given)
        for _ in range(2):
            for x, saved in zip(given, start, strict=True):
                # A step may have resized it.
                x.untyped_storage()[: saved.nbytes()].copy_(saved)
            graph.replay()
        return tuple(map(torch.clone, results))

    touched = [*inputs, *(run.on_both(call_on, keeps_results=True) or ())]
    is_exact = region.names.isdisjoint(ROUNDING) and all(map(values.is_short, touched))
    for x in touched:
        run.storages.note_computed(x, None if is_exact else 1 + values.largest([x]), is_whole=True)
    run.counts["replays"] += 1


LINES = {"compiled": call, "compiled_moves": call, "replayed": replay}
