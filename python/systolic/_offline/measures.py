"""What one instruction of an optimized program costs: a TPU's cycles, or the bytes that a GPU's kernel moves.

A TPU's time is the sum of the cycles, with each loop of a constant length multiplied out, over a clock rate that is
derived from the chip's published peak. Gathers, scatters and sorts get no cycles, and overlapped copies count as free.

A GPU's kernel is charged the whole of each buffer that it touches, at each pass of such a loop. On a card the compiler
times several kernels for each product, and so may choose others than it does offline.
"""

import math
import re

from systolic._base.protobuf import Message
from systolic._offline.optimized import BACKEND_CONFIG, CALL_TARGET, OPCODE, OPERANDS, SHAPE

_NO_WORK = r"parameter|constant|tuple|get-tuple-element|bitcast|opt-barrier|after-all|add-dependency|.*-(update|done)"
_NO_KERNEL = re.compile(_NO_WORK)
# On a TPU these also work on scalars, or overlap with others.
_NO_CYCLES = re.compile(
    rf"{_NO_WORK}|.*-start|add|subtract|multiply|divide|compare|select|and|or|xor|not|shift-.*|convert|bitcast-convert"
    r"|clamp|maximum|minimum|negate|ConcatBitcast|X64.*|AllocateBuffer|Assume.*"
)
# The compiler's way to say that it has no idea.
_MOST_CYCLES = 1 << 62

# Field numbers of ShapeProto, and values of PrimitiveType, in XLA's xla_data.proto. Any other type takes one byte.
_ELEMENT_TYPE, _DIMENSIONS, _TUPLE_SHAPES = 2, 3, 4
_BYTE_TYPES = (2, 6)
_TYPES_BY_WIDTH = {0: (13, 14, 17), 2: (3, 7, 10, 16), 4: (4, 8, 11), 8: (5, 9, 12, 15), 16: (18,)}
_WIDTHS = {element_type: width for width, types in _TYPES_BY_WIDTH.items() for element_type in types}


def cycles(instruction: Message, _by_id: dict[int, Message]) -> int | None:
    """As libtpu estimates them."""
    estimate = re.search(rb'"estimated_cycles":"(\d+)"', instruction.raw(BACKEND_CONFIG))
    if estimate and int(estimate[1]) < _MOST_CYCLES:
        return int(estimate[1])
    return 0 if _NO_CYCLES.fullmatch(instruction.text(CALL_TARGET) or instruction.text(OPCODE)) else None


def bytes_moved(instruction: Message, by_id: dict[int, Message]) -> int:
    """Those of its operands and results. On a GPU each instruction that is left outside a fusion is a kernel."""
    opcode = instruction.text(OPCODE)
    if _NO_KERNEL.fullmatch(opcode):
        return 0
    shape = Message(instruction.raw(SHAPE))
    results = shape.messages(_TUPLE_SHAPES) or [shape]
    # A call into cuBLAS or cuDNN returns its scratch memory last.
    if opcode == "custom-call" and len(results) > 1 and next(results[-1].numbers(_ELEMENT_TYPE), 0) in _BYTE_TYPES:
        results.pop()
    operands = [Message(by_id[each].raw(SHAPE)) for each in set(instruction.numbers(OPERANDS)) if each in by_id]
    return sum(map(_size, operands + results))


def _size(shape: Message) -> int:
    own = _WIDTHS.get(next(shape.numbers(_ELEMENT_TYPE), 0), 1) * math.prod(shape.numbers(_DIMENSIONS))
    return own + sum(map(_size, shape.messages(_TUPLE_SHAPES)))
