"""Counts of what a program reads, for tensors of which it should read only a part."""

import re
from pathlib import Path

import torch

from systolic import _C
from systolic._base.protobuf import Message
from systolic._offline import measures
from systolic._offline.optimized import OPCODE, OPERANDS, SHAPE
from systolic._runtime import targets

# Field numbers in XLA's hlo.proto.
_MODULE, _COMPUTATIONS, _INSTRUCTIONS, _ID = 1, 3, 2, 35
# These take a part of their first operand, or update it in place.
_PARTIAL = {"dynamic-slice", "gather", "dynamic-update-slice", "scatter"}
# These hand a buffer on. What is within a fusion or a loop is looked at in its own computation.
_FREE = {"bitcast", "tuple", "get-tuple-element", "while", "fusion", "call", "async-start", "opt-barrier"}


def whole_reads(stablehlo, least_bytes):
    """The instructions of the optimized program for an H100 that go through all of an operand of at least that size."""
    optimized = _C.OfflineJob(stablehlo, targets.prepare("h100").name).analyze()["optimized"]
    computations = Message(Message(optimized).raw(_MODULE)).messages(_COMPUTATIONS)
    found = []
    for computation in computations:
        instructions = {next(each.numbers(_ID), 0): each for each in computation.messages(_INSTRUCTIONS)}
        for each in instructions.values():
            opcode = each.text(OPCODE)
            operands = [] if opcode in _FREE else list(each.numbers(OPERANDS))[opcode in _PARTIAL :]
            sizes = (measures._size(Message(instructions[operand].raw(SHAPE))) for operand in operands)
            found += [(opcode, size) for size in sizes if size >= least_bytes]
    return found


def bytes_touched(function):
    """Those of the pages that the host runtime, or anything else in this process, reads or writes. Linux marks them."""
    torch.tpu.synchronize()
    Path("/proc/self/clear_refs").write_text("2")
    before = _anonymous_bytes_referenced()
    function()
    torch.tpu.synchronize()
    return _anonymous_bytes_referenced() - before


def _anonymous_bytes_referenced():
    return int(re.search(r"Referenced: +(\d+)", Path("/proc/self/smaps_rollup").read_text())[1]) << 10
