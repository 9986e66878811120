"""Reads the cycles that libtpu estimates for each instruction of an optimized program."""

import collections
import dataclasses
import re

from systolic._protobuf import Message

# Field numbers in XLA's hlo.proto and xla_data.proto.
_MODULE = 1
_COMPUTATIONS, _ENTRY_ID = 3, 6
_INSTRUCTIONS, _COMPUTATION_ID = 2, 5
_OPCODE, _METADATA, _LITERAL, _CALL_TARGET, _CALLED, _BACKEND_CONFIG, _DIRECTION = 2, 7, 8, 28, 38, 43, 63
_OP_NAME = 2
_INT32S = 4

# These move no data, work on scalars, or overlap with others.
_FREE = re.compile(
    r"parameter|constant|tuple|get-tuple-element|bitcast|opt-barrier|after-all|.*-(start|update|done)|add|subtract|multiply"
    r"|divide|compare|select|and|or|xor|not|shift-.*|convert|bitcast-convert|clamp|maximum|minimum|negate"
    r"|ConcatBitcast|X64.*|AllocateBuffer|Assume.*"
)
# The compiler's way to say that it has no idea.
_MOST_CYCLES = 1 << 62


@dataclasses.dataclass
class Cycles:
    """A program's, by the site and the ATen op from which each instruction came."""

    by_origin: collections.Counter[tuple[int, str]] = dataclasses.field(default_factory=collections.Counter)
    instructions: collections.Counter[tuple[int, str]] = dataclasses.field(default_factory=collections.Counter)
    with_each_loop_once: int = 0
    unestimated: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    counted_loops: int = 0
    open_loops: int = 0
    """Those whose count of iterations is not a constant. Their bodies count once."""
    branches: int = 0

    def add(self, other: "Cycles", times: int = 1) -> None:
        self.by_origin.update({origin: cycles * times for origin, cycles in other.by_origin.items()})
        self.instructions += other.instructions
        self.unestimated += other.unestimated
        self.with_each_loop_once += other.with_each_loop_once
        self.counted_loops += other.counted_loops
        self.open_loops += other.open_loops
        self.branches += other.branches


def count_cycles(optimized: bytes) -> Cycles:
    """For a serialized HloModuleProtoWithConfig."""
    module = Message(Message(optimized).raw(_MODULE))
    computations = {next(each.numbers(_COMPUTATION_ID), 0): each for each in module.messages(_COMPUTATIONS)}
    return _count(next(module.numbers(_ENTRY_ID), 0), computations, frozenset())


def _require(condition: object) -> None:
    if not condition:
        raise ValueError("the program that libtpu returned has a call that leads nowhere, or back to itself")


def _count(number: int, computations: dict[int, Message], callers: frozenset[int]) -> Cycles:
    _require(number in computations and number not in callers)
    total, callers = Cycles(), callers | {number}
    for instruction in computations[number].messages(_INSTRUCTIONS):
        opcode, called = instruction.text(_OPCODE), list(instruction.numbers(_CALLED))
        if opcode == "while":
            _require(len(called) == 2 and called[1] in computations)
            body, condition = called
            iterations = _iterations(computations[condition])
            total.add(_count(body, computations, callers), 1 if iterations is None else iterations)
            total.open_loops += iterations is None
            total.counted_loops += iterations is not None
        elif opcode in ("conditional", "call"):
            _require(called)
            sides = [_count(each, computations, callers) for each in called]
            total.add(max(sides, key=lambda side: side.by_origin.total()))
            total.branches += opcode == "conditional"
        else:
            _count_instruction(instruction, opcode, total)
    return total


def _count_instruction(instruction: Message, opcode: str, total: Cycles) -> None:
    kind = instruction.text(_CALL_TARGET) or opcode
    named = re.search(r"site(\d+)/(\w*)", Message(instruction.raw(_METADATA)).text(_OP_NAME))
    origin = (int(named[1]), named[2] or kind) if named else (0, kind)
    estimate = re.search(rb'"estimated_cycles":"(\d+)"', instruction.raw(_BACKEND_CONFIG))
    if estimate and int(estimate[1]) < _MOST_CYCLES:
        total.by_origin[origin] += int(estimate[1])
        total.instructions[origin] += 1
        total.with_each_loop_once += int(estimate[1])
    elif not _FREE.fullmatch(kind):
        total.unestimated[origin[1]] += 1


def _iterations(condition: Message) -> int | None:
    """Our loops, and those that XLA adds, count up by one from zero."""
    instructions = [(each.text(_OPCODE), each) for each in condition.messages(_INSTRUCTIONS)]
    tests = [each.text(_DIRECTION) for opcode, each in instructions if opcode == "compare"]
    bounds = [bound for _, each in instructions for bound in Message(each.raw(_LITERAL)).numbers(_INT32S)]
    return bounds[0] if tests == ["LT"] and len(bounds) == 1 and bounds[0] < 1 << 31 else None
