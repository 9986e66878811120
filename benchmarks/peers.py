"""Contenders in processes of their own. TorchTPU and PyTorch/XLA each need an environment: see `make peers`."""

import contextlib
import importlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from benchmarks.places import CPU, PLACES, Place

TORCH_TPU_STRICT, TORCH_TPU, TORCH_XLA = "TorchTPU Strict", "TorchTPU DeferAndFuse", "PyTorch/XLA"
_ANSWER = "answer: "  # among whatever else the peers print
_FOLDER = Path(__file__).parents[1] / "build/peers"
_PEERS = {
    TORCH_TPU_STRICT: ("torch_tpu", Place("tpu", "DEFER_NEVER")),
    TORCH_TPU: ("torch_tpu", Place("tpu", "DEFER_AND_FUSE")),
    TORCH_XLA: ("torch_xla", Place("xla")),
}


def installed() -> list[str]:
    if "SYSTOLIC_BENCH_NO_PEERS" in os.environ:
        return []
    return [name for name, (package, _) in _PEERS.items() if (_FOLDER / package / "installed").exists()]


def python_for(name: str) -> tuple[str, dict[str, str]]:
    """The interpreter and the variables for a peer, or for one of our own places."""
    if name in _PEERS:
        folder = _FOLDER / _PEERS[name][0]
        plugins = [("TPU_LIBRARY_PATH", str(each)) for each in folder.glob("lib/*/*/xla_plugins/*/xla_cpu_pjrt.so")]
        return str(folder / "bin/python"), {**os.environ, "PJRT_DEVICE": "CPU", **dict(plugins)}
    return sys.executable, {**os.environ, **({"TORCH_TPU_PLATFORM": "off"} if name == CPU else {})}


def enter(name: str) -> Place:
    """Makes the device available, in the process that `python_for` describes."""
    if name not in _PEERS:
        return PLACES[name]
    package, place = _PEERS[name]
    if package == "torch_xla":
        importlib.import_module(package)
        return place
    # TorchTPU registers nothing without a chip. Its attention needs a newer CPU plugin, but for the math form.
    importlib.import_module("torch_tpu._loader")._init_device("tpu")
    cuda = sys.modules["torch"].backends.cuda
    for switch in (cuda.enable_flash_sdp, cuda.enable_mem_efficient_sdp, cuda.enable_cudnn_sdp):
        switch(False)
    sys.modules["torch"]._C._set_sdp_use_overrideable(False)
    return place


class FailedError(RuntimeError):
    """A process has ended early. The message is the last line that it printed."""


@contextlib.contextmanager
def in_own_process(name: str, make: Callable[..., Callable[..., Any]], *settings: Any) -> Iterator[Callable[..., Any]]:
    """A stand-in for `make(place, *settings)`. Arguments and results travel as JSON."""
    python, environment = python_for(name)
    command = [python, "-m", __name__, name, make.__module__, make.__name__, json.dumps(settings)]
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(
            command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, text=True
        ) as process,
    ):

        def call(*arguments: Any) -> Any:
            with contextlib.suppress(BrokenPipeError):
                os.write(process.stdin.fileno(), f"{json.dumps(arguments)}\n".encode())
            for line in process.stdout:
                if line.startswith(_ANSWER):
                    return json.loads(line.removeprefix(_ANSWER))
            log.seek(0)
            errors = [line for line in log if "Error" in line] or [f"exit status {process.wait()}"]
            raise FailedError(errors[-1].strip()[:200])

        try:
            yield call
        finally:
            process.kill()


def start(
    stack: contextlib.ExitStack, names: Sequence[str], make: Callable[..., Callable[..., Any]], *settings: Any
) -> dict[str, tuple[Callable[..., Any], Any]]:
    """Calls each once, and returns it with that result. A peer that cannot do the work is reported, and left out."""
    started = {}
    for name in names:
        call = stack.enter_context(in_own_process(name, make, *settings))
        try:
            started[name] = call, call()
        except FailedError as error:
            if name not in _PEERS:
                raise
            print(f"  {name} cannot run this here: {error}")
    return started


def _serve(name: str, module: str, function: str, settings: str) -> None:
    place = enter(name)
    work = getattr(importlib.import_module(module), function)(place, *json.loads(settings))
    for line in sys.stdin:
        print(f"\n{_ANSWER}{json.dumps(work(*json.loads(line)))}", flush=True)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
