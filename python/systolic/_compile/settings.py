"""The options of one compiled graph, and what its parts share."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from systolic._compile.routing import OPTION_NAMES
from systolic.tpu.compiler import TpuCompileDebug

_MOST_BUCKETS = 8


@dataclasses.dataclass
class Settings:
    """Never cached with the graph, since the same graph may come from other lines or with other options."""

    name: str | None = None
    is_serializable: bool = True
    owes_submission: bool = False
    """The first call is still to raise AsyncCompilationSubmitted."""
    debug: TpuCompileDebug | None = None
    debug_callback: Callable[[TpuCompileDebug], object] | None = None
    symbols_vary: bool = True
    """False under `dynamic=True`, which makes symbols of sizes that have never changed."""
    is_spmd_safe: bool = False
    stack_traces: list[str] = dataclasses.field(default_factory=list)
    graph_count: int = 0
    """2 if there is a backward graph."""
    whole_runner: Callable[[Sequence[Any]], list[Any]] | None = None
    """Runs the forward graph, if its inputs and outputs are just those of the traced function."""

    @classmethod
    def parse(cls, options: Mapping[str, Any], name: str | None) -> "Settings":
        """Raises ValueError or TypeError for an option that makes no sense."""
        if unknown := sorted(set(options) - set(OPTION_NAMES)):
            raise ValueError(f"the tpu backend has no option {unknown[0]!r}; it has {', '.join(OPTION_NAMES)}")
        _check_count(options, "num_dynamic_buckets", _MOST_BUCKETS)
        _check_count(options, "bucket_size", None)
        name = options.get("custom_module_name") or options.get("name") or name
        if name is not None and (not isinstance(name, str) or "\0" in name):
            raise TypeError(f"a compiled module's name must be a string without NUL characters, but got {name!r}")
        callback = options.get("debug_callback")
        if callback is not None and not callable(callback):
            raise TypeError(f"debug_callback must be a function of one TpuCompileDebug, but got {callback!r}")
        return cls(
            name=name,
            # A cached graph has no FX code to show.
            is_serializable=bool(options.get("serializable", True)) and callback is None,
            owes_submission=bool(options.get("async_compile", False)),
            debug=None if callback is None else TpuCompileDebug(),
            debug_callback=callback,
        )

    def report(self) -> None:
        """Calls the debug callback, once."""
        callback, self.debug_callback = self.debug_callback, None
        if callback is not None and self.debug is not None:
            callback(self.debug)


def _check_count(options: Mapping[str, Any], name: str, most: int | None) -> None:
    value = options.get(name, 1)
    if type(value) is not int or value < 1 or (most is not None and value > most):
        expected = "a positive int" if most is None else f"an int from 1 to {most}"
        raise ValueError(f"{name} must be {expected}, but got {value!r}")
