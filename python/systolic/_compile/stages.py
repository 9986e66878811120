"""Runs a graph program: its recorded steps as native calls, and any others in between, all cut as one program."""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from systolic import _C
from systolic._compile import blame
from systolic._compile.control_flow import on_device
from systolic._compile.graph_program import (
    GraphProgram,
    Ref,
    Registers,
    Step,
    failed_steps,
    registers_in,
    resolve,
    run_steps,
)
from systolic._compile.settings import AsyncCompilationSubmitted, Settings

Runner = Callable[[Sequence[Any]], list[Any]]


def runner_for(program: GraphProgram, settings: Settings, texts: list[str] | None) -> Runner:
    """The graph program's outputs are a flat list. Each recording's StableHLO is appended to `texts`, if given."""
    if is_one_segment(program):
        return _Segment(program, settings, texts).run
    return _Stages(program, settings, texts).run  # type: ignore[no-any-return]


def is_one_segment(program: GraphProgram) -> bool:
    """Whether all of it is recorded, unless a step turns out to need data."""
    return program.takes_only_device_inputs and not any(step.is_eager for step in program.steps)


def record(program: GraphProgram, arguments: Sequence[Any], settings: Settings) -> _C.Recorded:
    """For tensors that are laid out, and share storages, as these do."""

    def run_on(placeholders: list[torch.Tensor]) -> list[Any]:
        remaining = iter(placeholders)
        outputs = program(*(next(remaining) if isinstance(x, torch.Tensor) else x for x in arguments))
        return _in_own_shapes(outputs, placeholders)

    # The tracer has already done what autograd and autocast would.
    with torch._C._AutoDispatchBelowAutograd(), torch._C._DisableAutocast():
        tensors = [x for x in arguments if isinstance(x, torch.Tensor)]
        return _C.Recorded(run_on, tensors, mirrors=True, name=settings.name, bucket_size=settings.bucket_size)


def _in_own_shapes(outputs: Sequence[Any], inputs: list[torch.Tensor]) -> list[Any]:
    """An output that is a reshape of a storage of its own is stored in its shape, which spares eager ops a program."""
    tensors = [each for each in (*inputs, *outputs) if isinstance(each, torch.Tensor) and not each.is_cpu]
    users = collections.Counter(tensor.untyped_storage()._cdata for tensor in tensors)

    def is_reshape(output: Any) -> bool:
        if not isinstance(output, torch.Tensor) or output.is_conj() or output.is_neg() or not output.is_contiguous():
            return False
        return users[output.untyped_storage()._cdata] == 1 and output.nbytes == output.untyped_storage().nbytes()

    return [output.clone() if is_reshape(output) else output for output in outputs]


class _Segment:
    """Steps that are all recorded. There is a recording for each set of sizes, layouts and numbers that is passed."""

    def __init__(self, program: GraphProgram, settings: Settings, texts: list[str] | None) -> None:
        self._program, self._settings, self._texts = program, settings, texts
        self._recordings = _C.CompiledGraph()
        self._first_sizes: dict[tuple[int, int], int] = {}
        self._varying: set[tuple[int, int]] = set()
        self._is_prepared = False
        self._run_in_parts: Runner | None = None  # once one of the steps has turned out to need data

    def run(self, arguments: Sequence[Any]) -> list[Any]:
        outputs = self._recordings.call(arguments)
        return self._run_new(arguments, arguments) if outputs is None else outputs

    def run_converting(self, given: Sequence[Any]) -> list[Any]:
        """Also takes CPU tensors. A step that needs their data gets them as they were given."""
        if self._run_in_parts:
            return self._run_in_parts(given)
        arguments = [on_device(argument) for argument in given]
        outputs = self._recordings.call(arguments)
        return self._run_new(arguments, given) if outputs is None else outputs

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _run_new(self, arguments: Sequence[Any], given: Sequence[Any]) -> list[Any]:
        if self._run_in_parts:
            return self._run_in_parts(given)
        key = self._recordings.key(arguments)
        tensors = [argument for argument in arguments if isinstance(argument, torch.Tensor)]
        try:
            recorded = record(self._program, arguments, self._settings)
        except _C.NeedsDataError as error:
            self._split_at(failed_steps(error)[-1])
            return self._run_new(arguments, given)  # type: ignore[no-any-return]
        except Exception as error:
            blame.name_step(error, self._settings)
            raise
        if self._settings.bucket_size != _C.NO_BUCKETS:
            self._expect_varying(recorded, arguments, tensors)
        if self._texts is not None and self._settings.debug is not None:
            self._texts.append(recorded.stablehlo(_C.PRINT_PLAIN))
            self._settings.debug.compiled_executables.append(recorded)
        recorded.set_role(self._program.role)
        # Preparing ends a step that is being joined, and a graph with dynamic sizes is recorded for each new size.
        if not self._is_prepared or self._program.role == _C.GRAPH_ALONE:
            self._prepare(recorded, arguments, tensors)
        self._is_prepared = True
        self._recordings.add(key, recorded)
        return recorded.call(tensors)

    def _split_at(self, needy: Step) -> None:
        steps = [dataclasses.replace(step, is_eager=True) if step is needy else step for step in self._program.steps]
        self._run_in_parts = _Stages(dataclasses.replace(self._program, steps=steps), self._settings, self._texts).run

    def _expect_varying(self, recorded: _C.Recorded, arguments: Sequence[Any], tensors: list[torch.Tensor]) -> None:
        registers = (
            each for each, x in zip(self._program.inputs, arguments, strict=True) if isinstance(x, torch.Tensor)
        )
        for index, (register, tensor) in enumerate(zip(registers, tensors, strict=True)):
            for dim in self._program.symbolic_dims.get(register, ()):
                size = tensor.shape[dim]
                if self._first_sizes.setdefault((index, dim), size) != size or self._settings.symbols_vary:
                    self._varying.add((index, dim))
        for index, dim in self._varying:
            recorded.expect_varying(tensors, index, dim)

    def _prepare(self, recorded: _C.Recorded, arguments: Sequence[Any], tensors: list[torch.Tensor]) -> None:
        """Compiles before anything is overwritten, so that a refusal costs the user no tensor."""
        submits, self._settings.owes_submission = self._settings.owes_submission, False
        try:
            recorded.prepare(tensors, not submits)
        except Exception as error:
            blame.name_refused_op(error, self._program, arguments, self._settings)
            raise
        self._settings.report()
        if submits:
            raise AsyncCompilationSubmitted(lambda: self._prepare(recorded, arguments, tensors))


class _Stages:
    """Segments, with the steps that run on each call between them."""

    def __init__(self, program: GraphProgram, settings: Settings, texts: list[str] | None) -> None:
        self._program, self._settings = program, settings
        self._stages: list[tuple[Callable[[Registers], None], set[int]]] = []  # each with the registers that it ends
        needed = set(registers_in(program.outputs))
        groups = [list(group) for _, group in itertools.groupby(program.steps, lambda step: step.is_eager)]
        for steps in reversed(groups):
            written = dict.fromkeys(register for step in steps for register in step.writes)
            inputs = list(dict.fromkeys(each for step in steps for each in step.reads if each not in written))
            outputs = [register for register in written if register in needed]
            if steps[0].is_eager:
                stage = self._eager_stage(steps)
            else:
                part = GraphProgram(inputs, steps, list(map(Ref, outputs)), program.symbolic_dims)
                stage = self._recorded_stage(_Segment(part, settings, texts), inputs, outputs)
            self._stages.insert(0, (stage, {*inputs, *written} - needed))
            needed.update(inputs)

    def _eager_stage(self, steps: list[Step]) -> Callable[[Registers], None]:
        def stage(registers: Registers) -> None:
            try:
                run_steps(steps, registers)
            except Exception as error:
                blame.name_step(error, self._settings)
                raise

        return stage

    @staticmethod
    def _recorded_stage(segment: _Segment, inputs: list[int], outputs: list[int]) -> Callable[[Registers], None]:
        def stage(registers: Registers) -> None:
            arguments = [registers[register] for register in inputs]
            registers.update(zip(outputs, segment.run_converting(arguments), strict=True))

        return stage

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    @torch.no_grad()
    def run(self, arguments: Sequence[Any]) -> list[Any]:
        if self._settings.owes_submission:
            self._settings.owes_submission = False
            raise AsyncCompilationSubmitted(lambda: None)
        registers = dict(zip(self._program.inputs, arguments, strict=True))
        _C.begin_compiled_graph(self._program.role)
        _C.enter(gathers=True)
        try:
            for stage, ended in self._stages:
                stage(registers)
                for register in ended:
                    registers.pop(register, None)
        finally:
            _C.leave()
        _C.end_compiled_graph(self._program.role)
        self._settings.report()
        return list(resolve(self._program.outputs, registers))
