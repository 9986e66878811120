"""List the ATen overloads that have a kernel on the device."""

import argparse
import collections
import fnmatch

from systolic.cli import device


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("patterns", nargs="*", default=["*"], help="names or globs, such as 'linalg_*'")


def run(arguments: argparse.Namespace) -> None:
    device.register()
    import torch

    overloads = collections.defaultdict(list)
    for registration in sorted(torch._C._dispatch_get_registrations_for_dispatch_key("PrivateUse1")):
        name, _, overload = registration.removeprefix("aten::").partition(".")
        if registration.startswith("aten::") and any(fnmatch.fnmatchcase(name, glob) for glob in arguments.patterns):
            overloads[name].append(overload or "default")
    for name, own in overloads.items():
        print(f"{name}: {', '.join(own)}")
    print(f"{len(overloads)} ops in {sum(map(len, overloads.values()))} overloads. PyTorch composes others from these.")
