"""Show the versions, the runtime, the cache and the patches, and test the device against the CPU."""

import argparse
import importlib.metadata
import os
import platform
import re
import time
from collections.abc import Callable, Iterable

from systolic._base.units import size_text, time_text
from systolic._runtime import hardware
from systolic.cli import cache, device

_PACKAGES = ("systolic", "torch", "xla-cpu-pjrt", "libtpu", "jax-cuda13-pjrt", "torch-tpu", "jax", "transformers")
_OURS = ("TORCH_TPU_", "TPU_", "LIBTPU_", "XLA_FLAGS", "MEGASCALE_", "CUDA_VISIBLE_DEVICES", "CUDA_HOME")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--full", action="store_true", help="the acceptance run: ops, a model, kernels and timings")


def run(arguments: argparse.Namespace) -> int:
    print("Systolic doctor")
    passed = [_section("Versions", _versions), _section("Variables", _variables), _section("Cache", cache.describe)]
    passed.append(_section("Runtime", _runtime_facts))
    if passed[-1]:
        passed.append(_section("Patches of PyTorch and of libraries", _patches))
        from systolic.cli.acceptance import checks, timings

        for title, group in checks.FULL.items() if arguments.full else [("Self-test against the CPU", checks.QUICK)]:
            print(f"\n{title}")
            passed += [_check(name, check) for name, check in group.items()]
        if arguments.full:
            passed.append(_section("Timings", timings.measure))
    print("\nAll is well." if all(passed) else f"\n{passed.count(False)} FAILED.")
    return int(not all(passed))


def _section(title: str, lines: Callable[[], Iterable[str]]) -> bool:
    print(f"\n{title}")
    try:
        for line in lines():
            print(f"  {line}", flush=True)
    except Exception as error:
        print(f"  FAILED: {_explain(error)}")
        return False
    return True


def _check(name: str, check: Callable[[], None]) -> bool:
    # The name comes first, so that the report shows what was running if the process dies.
    print(f"  {name:<32}", end="", flush=True)
    start = time.monotonic()
    try:
        check()
    except Exception as error:
        print(f"FAILED: {_explain(error)}")
        return False
    print(f"ok  {time_text(time.monotonic() - start)}")
    return True


def _explain(error: Exception) -> str:
    lines = [line for line in str(error).splitlines() if line.strip()]
    return f"{type(error).__name__}: " + "\n    ".join(lines[:12])


def _versions() -> Iterable[str]:
    yield f"{'python':<15}{platform.python_version()} on {platform.platform()}"
    for package in _PACKAGES:
        try:
            yield f"{package:<14} {importlib.metadata.version(package)}"
        except importlib.metadata.PackageNotFoundError:
            yield f"{package:<14} not installed"


def _variables() -> list[str]:
    # The report is for pasting in public, and a store's URL may hold a password or a token.
    named = sorted(f"{name}={value}" for name, value in os.environ.items() if name.startswith(_OURS))
    return [re.sub(r"(?<=://)[^/]*@|(?<=\?)\S+", "***", line) for line in named] or ["none is set"]


def _runtime_facts() -> Iterable[str]:
    tpus = hardware.find_tpus()
    yield f"{'TPU devices':<15}{f'{len(tpus)} of {tpus[0].name}' if tpus else 'none'}"
    choice = device.register()
    from systolic import tpu
    from systolic._runtime import startup

    yield f"{'runtime':<15}{choice.kind} (on {startup.platform().hardware}), because {choice.reason}"
    startup.start(announces=False)
    yield f"{'plugin':<15}{startup.plugin_path()}"
    yield f"{'device':<15}{tpu.get_device_name()}, {size_text(tpu.mem_get_info()[1])}"


def _patches() -> Iterable[str]:
    from systolic._patches import registry, table

    for patch in table.PATCHES:
        yield f"{patch.targets[0].replace(':', '.')}  [{registry.outcome_of(patch)}]"
        yield f"    {patch.reason}. Written for {patch.versions}, and applied {patch.when.value}."
    if failed := [patch.module for patch in table.PATCHES if registry.outcome_of(patch).startswith("failed")]:
        raise RuntimeError(f"a target has moved in {', '.join(failed)}; install the version that its row names")
