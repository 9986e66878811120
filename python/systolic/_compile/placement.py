"""Decides which steps are recorded once, and which must run on each call."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from systolic._compile import control_flow
from systolic._compile.graph_program import GraphProgram, Step, registers_in

ON_DEVICE = torch.empty((), device="meta")
"""The example of a register that the tracer did not see."""

_NUMBERS = int | float | torch.SymInt | torch.SymFloat | torch.SymBool | None


def is_on_cpu(example: object) -> bool:
    """Whether it is a tensor, and on the CPU."""
    return isinstance(example, torch.Tensor) and example.device.type == "cpu"


def is_on_device(example: object) -> bool:
    """The tracer puts attention's seeds on the meta device, so that counts too."""
    return isinstance(example, torch.Tensor) and example.device.type != "cpu"


def _is_number(example: object) -> bool:
    """A jagged tensor's ragged size stays symbolic at run time, and only names its offsets."""
    return isinstance(example, _NUMBERS) and not (isinstance(example, torch.SymInt) and example.node.is_nested_int())


def place(program: GraphProgram, examples: Sequence[Any]) -> None:
    """Sets `is_eager`, and orders the steps so that the recorded ones lie together. `examples` are by register."""
    program.takes_only_device_inputs = all(
        is_on_device(examples[register]) or _is_number(examples[register]) for register in program.inputs
    )
    host_steps = [step for step in program.steps if not any(map(is_on_device, _touched(step, examples)))]
    _mark_eager(program, examples, {id(step) for step in host_steps})

    on_host = {id(step) for step in host_steps if step.is_eager and not step.is_opaque and not _is_random(step)}
    known = set(program.inputs)
    needed = {*registers_in(program.outputs), *(register for step in program.steps for register in step.reads)}
    before, within, after = [], [], []
    for step in program.steps:
        if id(step) in on_host and _is_mutation(step) and step.result not in needed:
            after.append(step)
        elif id(step) in on_host and not _is_mutation(step) and known.issuperset(step.reads):
            before.append(step)
            known.update(step.writes)
        else:
            within.append(step)
    # Only a graph whose writes all come last can be reordered.
    writes = [_is_mutation(step) for step in program.steps]
    if writes == sorted(writes):
        program.steps = before + within + after


def _touched(step: Step, examples: Sequence[Any]) -> list[Any]:
    return tree_leaves([examples[register] for register in (*step.reads, *step.writes)])


def _is_random(step: Step) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(step.target, "tags", ())


def _is_mutation(step: Step) -> bool:
    return isinstance(step.target, torch._ops.OpOverload) and step.target._schema.is_mutable


def _mark_eager(program: GraphProgram, examples: Sequence[Any], host_steps: set[int]) -> None:
    """Work on the CPU is folded into the recording if it depends on sizes alone, and only the device sees it."""
    live = {register for register in program.inputs if is_on_cpu(examples[register])}  # new on each call
    escaping = {register for register in registers_in(program.outputs) if is_on_cpu(examples[register])}

    def must_be_eager(step: Step) -> bool:
        live_tensors = [examples[register] for register in step.reads if register in live]
        if id(step) in host_steps:
            return bool(live_tensors) or _is_random(step) or not escaping.isdisjoint(step.writes)
        gives_cpu_tensor = any(map(is_on_cpu, tree_leaves(examples[step.result])))
        # A CPU scalar joins the launch's numbers. Anything larger is the op's own business.
        return any(tensor.dim() for tensor in live_tensors) or (
            gives_cpu_tensor and not control_flow.is_control_flow(step.target)
        )

    settled: set[int] = set()
    count = -1
    while count != len(settled):
        count = len(settled)
        for step in (*program.steps, *reversed(program.steps)):
            if id(step) not in settled and (step.is_eager or step.is_opaque or must_be_eager(step)):
                step.is_eager = True
                settled.add(id(step))
                live.update(register for register in step.writes if is_on_cpu(examples[register]))
                escaping.update(register for register in step.reads if not is_on_device(examples[register]))
