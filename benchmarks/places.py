"""The places where PyTorch code is timed."""

import contextlib
import dataclasses
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

import torch


@dataclasses.dataclass(frozen=True)
class Place:
    device: str
    mode: str | None = None
    compiles: bool = False
    compile_mode: str | None = None
    replays: bool = False

    def in_mode(self) -> contextlib.AbstractContextManager[object]:
        if self.mode is None:
            return contextlib.nullcontext()
        return torch.tpu.set_eager_mode(getattr(torch.tpu.EagerMode, self.mode))

    def wait(self) -> None:
        if self.device == "tpu":
            torch.accelerator.synchronize()
        elif self.device == "cuda":
            torch.cuda.synchronize()
        elif self.device == "xla":
            sys.modules["torch_xla"].sync(wait=True)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Sets the mode for the block, and at its end waits for all of its work."""
        with self.in_mode():
            yield
            self.wait()


STRICT = "Systolic Strict"
FUSED = "Systolic DeferAndFuse"
COMPILED = "Systolic compiled"
REDUCED = "Systolic reduce-overhead"
REPLAYED = "Systolic replayed"
CPU = "PyTorch CPU"
INDUCTOR = "Inductor"
PLACES = {STRICT: Place("tpu", "DEFER_NEVER"), FUSED: Place("tpu", "DEFER_AND_FUSE"), CPU: Place("cpu")}
COMPILING_PLACES = {COMPILED: Place("tpu", "DEFER_NEVER", compiles=True), INDUCTOR: Place("cpu", compiles=True)}
ONE_LAUNCH_PLACES = {
    REDUCED: Place("tpu", "DEFER_NEVER", compiles=True, compile_mode="reduce-overhead"),
    REPLAYED: Place("tpu", "DEFER_AND_FUSE", replays=True),
}


def measure_in_new_process(module: str, name: str, cache: str) -> dict[str, Any]:
    """Runs the module with the place's name as its argument. Its last line of output is JSON."""
    environment = {**os.environ, "TORCH_TPU_CACHE_DIR": cache, "TORCHINDUCTOR_CACHE_DIR": f"{cache}/torch"}
    if name == CPU:
        environment["TORCH_TPU_PLATFORM"] = "off"
    result = subprocess.run(
        [sys.executable, "-m", module, name], env=environment, capture_output=True, text=True, check=False
    )
    if result.returncode != 0:
        raise SystemExit(f"{name} failed:\n{result.stderr}")
    return json.loads(result.stdout.splitlines()[-1])
