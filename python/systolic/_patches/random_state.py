"""Has `fork_rng` restore the device's generator, as it does CUDA's."""

import contextlib
import functools
import inspect
from collections.abc import Iterator
from typing import Any

import torch

from systolic import _C
from systolic._base.dynamo import hide_from_dynamo


def fork_with_the_others(random: Any) -> None:
    """Reading the state is no use of the device, so a program that never names it sees no change."""
    fork_rng = random.fork_rng

    @hide_from_dynamo
    def state_to_restore(args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Tensor | None:
        given = inspect.signature(fork_rng).bind(*args, **kwargs).arguments
        names_devices = given.get("devices") is not None or given.get("device_type") is not None
        return _C.default_generator().get_state() if given.get("enabled", True) and not names_devices else None

    @contextlib.contextmanager
    @functools.wraps(fork_rng)
    def forking(*args: Any, **kwargs: Any) -> Iterator[None]:
        # Dynamo would warn of our generator. It gives up at PyTorch's own, and this then runs again.
        state = None if torch.compiler.is_dynamo_compiling() else state_to_restore(args, kwargs)
        try:
            with fork_rng(*args, **kwargs):
                yield
        finally:
            if state is not None:
                _C.default_generator().set_state(state)

    random.fork_rng = forking
