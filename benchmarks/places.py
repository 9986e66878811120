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

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Sets the mode for the block, and at its end waits for all of its work."""
        if self.mode is None:
            yield
            return
        with torch.tpu.set_eager_mode(getattr(torch.tpu.EagerMode, self.mode)):
            yield
            torch.tpu.synchronize()


STRICT = "Systolic Strict"
FUSED = "Systolic DeferAndFuse"
CPU = "PyTorch CPU"
PLACES = {STRICT: Place("tpu", "DEFER_NEVER"), FUSED: Place("tpu", "DEFER_AND_FUSE"), CPU: Place("cpu")}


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
