"""Has `fork_rng` restore the device's generator, as it does CUDA's."""

import contextlib
import functools
import inspect
from collections.abc import Iterator
from typing import Any

import torch

from systolic import _C


def fork_with_the_others(random: Any) -> None:
    """Reading the state is no use of the device, so a program that never names it sees no change."""
    fork_rng = random.fork_rng

    def names_no_device(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        given = inspect.signature(fork_rng).bind(*args, **kwargs).arguments
        return given.get("enabled", True) and given.get("devices") is None and given.get("device_type") is None

    @contextlib.contextmanager
    @functools.wraps(fork_rng)
    def forking(*args: Any, **kwargs: Any) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            # Dynamo would warn of our generator. It gives up at PyTorch's own, and this then runs again.
            if not torch.compiler.is_dynamo_compiling() and names_no_device(args, kwargs):
                generator: torch.Generator = _C.default_generator()
                stack.callback(generator.set_state, generator.get_state())
            stack.enter_context(fork_rng(*args, **kwargs))
            yield

    random.fork_rng = forking
