"""Options for the XLA compiler, and the types that the options of `torch.compile` bring."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping

from systolic.tpu._modes import overridden

__all__ = ["AsyncCompilationSubmitted", "TpuCompileDebug", "custom_compiler_options"]


class AsyncCompilationSubmitted(Exception):  # noqa: N818 (TorchTPU's name)
    """Raised by the first call under `async_compile`, which has started the compile and run nothing."""

    def __init__(self, wait: Callable[[], None]) -> None:
        super().__init__("the graph is compiling in the background; call the function again to run it")
        self._wait = wait

    def resolve(self) -> None:
        """Waits for the compile, and raises its error if it failed."""
        self._wait()


@dataclasses.dataclass
class TpuCompileDebug:
    """What `debug_callback` gets at a graph's first call. The lists of programs grow as more of them are made."""

    pre_autograd_fx_code: list[str] = dataclasses.field(default_factory=list)
    pre_autograd_fx_readable: list[str] = dataclasses.field(default_factory=list)
    post_autograd_fx_forward_code: list[str] = dataclasses.field(default_factory=list)
    post_autograd_fx_forward_readable: list[str] = dataclasses.field(default_factory=list)
    post_autograd_fx_backward_code: list[str] = dataclasses.field(default_factory=list)
    post_autograd_fx_backward_readable: list[str] = dataclasses.field(default_factory=list)
    stablehlo_forward_text: list[str] = dataclasses.field(default_factory=list)
    stablehlo_backward_text: list[str] = dataclasses.field(default_factory=list)
    compiled_executables: list[object] = dataclasses.field(default_factory=list)
    """One opaque handle for each of those texts."""


def custom_compiler_options(options: Mapping[str, str]) -> contextlib.AbstractContextManager[None]:
    """Passes options to XLA for whatever is launched within a `with` block. Nested blocks merge; the inner one wins.

    `xla_optimization_level` and `xla_memory_fitting_level` take "O0" to "O3". Any other key is one of XLA's own.
    """
    for key, value in options.items():
        if not isinstance(key, str) or not isinstance(value, str):
            raise TypeError(f"compiler options map strings to strings, but got {key!r}: {value!r}")
        if "\0" in key + value:
            raise ValueError(f"the compiler option {key!r} contains a NUL character")
    return overridden(options=dict(options))
