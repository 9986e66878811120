"""The commands of `python -m systolic`.

Each is a module of this package, with its help as its docstring, `add_arguments(parser)` and `run(arguments)`.
"""

import argparse
import sys
from collections.abc import Sequence

from systolic.cli import cache, ops

_COMMANDS = {"cache": cache, "ops": ops}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m systolic", description="Tools for PyTorch's device 'tpu'.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        module.add_arguments(commands.add_parser(name, help=module.__doc__, description=module.__doc__))
    arguments = parser.parse_args(argv)
    try:
        _COMMANDS[arguments.command].run(arguments)
    except (OSError, ValueError) as error:
        print(f"systolic: {error}", file=sys.stderr)
        return 1
    return 0
