"""An accelerator's compiler on a function, with no such device: does it fit, and what does each line cost?"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from systolic._offline.report import Collective, JobTrace, OpCost, Report
from systolic._runtime import startup

__all__ = ["Collective", "JobTrace", "OpCost", "Report", "compile", "trace_job"]


def compile(  # noqa: A001
    fn: Callable[..., Any],
    args: Sequence[Any] | torch.Tensor = (),
    target: str = "v6e-1",
    *,
    kwargs: Mapping[str, Any] | None = None,
    cache: bool = False,
) -> Report:
    """Compiles `fn(*args, **kwargs)` as one program for one device of `target`, such as "v5e-1" or "h100".

    `fn` is a module or any function, such as a training step that calls `backward` and an optimizer. Its tensors may be
    on "meta", the CPU or the device, and none is changed. With `cache`, what `torch.compile` makes of it is put in the
    cache, for a machine that has such a TPU.

    Of CPU tensors, only arguments, modules' tensors and optimizer state count as moved to the device. Side effects
    other than on tensors do happen, and `fn` may be called more than once; do not use its model on another thread
    meanwhile. If it reads data, it is tried again with `torch.compiler.is_compiling()` true, which makes libraries such
    as Transformers stop doing so. A forward pass keeps no activations for a later backward pass.

    A step with collectives is compiled for the whole target. PyTorch's fake process group, with a rank for each of
    its devices, lets one process do that.
    """
    from systolic._offline import compile_report, tracing
    from systolic._runtime import targets

    if not callable(fn):
        raise TypeError(f"fn must be a module or a function, but got {type(fn).__name__}")
    if not isinstance(args, torch.Tensor | tuple | list):
        raise TypeError(f"args must be a tuple, but got {type(args).__name__}; pass keywords as kwargs=")
    args, kwargs = (args,) if isinstance(args, torch.Tensor) else tuple(args), dict(kwargs or {})
    startup.start()
    chosen = targets.prepare(target)
    if cache and not chosen.platform.compiles_ahead:
        raise ValueError(
            f"programs for {chosen.name} are tuned on the device, so none is cached ahead; leave out cache"
        )
    trace = tracing.trace(fn, args, kwargs, chosen.name)
    if cache and trace.recorded.device_count():
        raise ValueError("only programs for one device can be cached ahead, but fn has collectives; leave out cache")
    report = compile_report.for_trace(trace, chosen)
    if cache and report.fits:
        graphs = trace.compiled_graphs or tracing.trace(torch.compile(fn), args, kwargs, chosen.name).compiled_graphs
        for program in graphs:
            compile_report.store(program, chosen.name)
    return report


def trace_job(
    build: Callable[[], Callable[[], object]],
    world_size: int,
    target: str = "v6e-1",
    *,
    ranks: Iterable[int] | None = None,
) -> JobTrace:
    """Traces the step of a job of any size in this process, and compares the programs of its ranks. No compiler runs.

    `build` is called as each of `ranks`, by default the first and the last, within a fake process group. It makes the
    mesh and a model on "meta", shards that, and returns the step, which takes no arguments. Only the chip of `target`
    matters, not its count. The caches of `torch.compile` and of DTensor are cleared.
    """
    from systolic._offline import jobs
    from systolic._runtime import targets

    if not callable(build):
        raise TypeError(f"build must be a function that returns the step, but got {type(build).__name__}")
    if type(world_size) is not int or world_size < 1:
        raise ValueError(f"world_size must be a whole number above 0, but got {world_size!r}")
    chosen = list(dict.fromkeys((0, world_size - 1) if ranks is None else ranks))
    if not chosen or any(type(rank) is not int or not 0 <= rank < world_size for rank in chosen):
        raise ValueError(f"ranks must hold whole numbers from 0 to {world_size - 1}, but got {ranks!r}")
    startup.start()
    return jobs.trace(build, world_size, targets.find(target), chosen)
