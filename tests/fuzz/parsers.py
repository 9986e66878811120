"""Atheris's entry for the parsers in Python. An input's first byte chooses among them; each may only refuse it."""

import contextlib
import math
import os
import sys

import atheris
import torch  # noqa: F401 - before the instrumentation, which it would slow

with atheris.instrument_imports(include=["systolic"]):
    # The autoload has imported these.
    for loaded in ("systolic._base.env", "systolic._runtime.slices", "systolic._base.protobuf"):
        sys.modules.pop(loaded, None)
        package, _, name = loaded.rpartition(".")
        vars(sys.modules[package]).pop(name, None)
    from systolic import _C
    from systolic._base import env, protobuf
    from systolic._offline import compile_report, measures, optimized
    from systolic._runtime import slices

atheris.enabled_hooks.add("RegEx")


def read_topology(data):
    bounds = slices.parse_topology(data.decode())
    assert len(bounds) in (3, 4)
    assert math.prod(bounds) > 0


def read_addresses(data):
    assert all(0 < int(each.rpartition(":")[2]) < 2**16 for each in slices.parse_addresses(data.decode()))


def read_size(data):
    os.environ["FUZZED"] = data.decode()
    assert 0 <= env.byte_count("FUZZED", 0) < 2**63


def total_cost(program):
    return sum(optimized.count(program, each).by_origin.total() for each in (measures.cycles, measures.bytes_moved))


def read_program(data):
    """The input is a whole program, and also the one computation of a sound one."""
    with contextlib.suppress(ValueError):
        protobuf.without_trailing_zero(data)
        total_cost(data)
    assert total_cost(protobuf.field(1, protobuf.field(3, data))) >= 0


def read_instruction(data):
    """The input ends an instruction of each kind, which may call its own computation or an empty one."""
    field = protobuf.field
    instruction = field(2, ["while", "conditional", "call", "fusion"][len(data) % 4]) + data
    module = field(3, field(2, instruction)) + field(3, field(5, 1))
    assert total_cost(field(1, module)) >= 0


def read_refusal(data):
    opening = ["", "Used ", "required for x (", "(size="][len(data) % 4]
    ending = " of 16G hbm) exceeds available HBM) would exceed memory, space=hbm"
    refusal = opening + data.decode() + ending[ending.index(")") * (len(data) % 4 > 1) :]
    try:
        assert not compile_report._too_big(refusal, _C.find_target("v5e-1"), "func.func @main() -> ()\n", 100).fits
    except RuntimeError as error:
        assert refusal in str(error)  # noqa: PT017 - either outcome is right


PARSERS = [read_topology, read_addresses, read_size, read_program, read_instruction, read_refusal]


def parse(data):
    try:
        PARSERS[data[0] % len(PARSERS)](data[1:]) if data else None
    except ValueError as error:
        # Ours name what was being read. Python's own, from int() or float(), do not.
        if not isinstance(error, UnicodeError) and not any(
            word in str(error) for word in ("TORCH_TPU", "FUZZED", "the plugin", "the compiler", "null byte")
        ):
            raise


if __name__ == "__main__":
    atheris.Setup(sys.argv, parse)
    atheris.Fuzz()
