"""The commands of `python -m systolic`.

Each is a module of this package, with its help as its docstring, `add_arguments(parser)` and `run(arguments)`, which
may return an exit status.
"""

import argparse
import sys
from collections.abc import Sequence

from systolic.cli import cache, check, doctor, ops

_COMMANDS = {"cache": cache, "check": check, "doctor": doctor, "ops": ops}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m systolic", description="Tools for PyTorch's device 'tpu'.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        module.add_arguments(commands.add_parser(name, help=module.__doc__, description=module.__doc__))
    arguments = parser.parse_args(argv)
    try:
        return int(_COMMANDS[arguments.command].run(arguments) or 0)
    except (OSError, RuntimeError, ValueError) as error:
        print(f"systolic: {error}", file=sys.stderr)
        return 1
