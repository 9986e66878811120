"""The places where PyTorch code is timed."""

import contextlib
import dataclasses
from collections.abc import Iterator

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
