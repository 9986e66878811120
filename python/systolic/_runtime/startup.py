"""Starts the runtime, at the first use of the device."""

import atexit
import contextlib
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from systolic import _C
from systolic._base import env
from systolic._base.dynamo import hide_from_dynamo
from systolic._diagnostics import explain
from systolic._runtime import buckets, cache_settings, hardware, plugins, selection

_HOST_NOTICE = (
    'Systolic: device "tpu" is running on this machine\'s CPU, through XLA, because {reason}. '
    "Results are real; timings are not a TPU's."
)

_LAST_DEVICE_INDEX = 127

_lock = threading.RLock()
_choice: selection.Choice
# A bad variable must not break `import torch`, so its error waits for the first use.
_deferred_error: ValueError | None = None
_waiting: list[Callable[[], object]] = []


def prepare(choice: selection.Choice) -> None:
    """Reads what must be known before the start."""
    global _choice, _deferred_error
    _choice = choice
    adopt_local_rank()
    try:
        blocks = env.flag("TORCH_TPU_LAUNCH_BLOCKING", False)
        fuses = env.flag("TORCH_TPU_DEFER_AND_FUSE", False)
    except ValueError as error:
        _deferred_error = error
    else:
        _C.set_default_mode(_C.MODE_DEBUG if blocks else _C.MODE_FUSE if fuses else _C.MODE_STRICT)


def adopt_local_rank() -> int:
    """A script written for CUDA selects this index, so it means the process's device too. It may be set late."""
    given = env.text("LOCAL_RANK") or ""
    rank = int(given) if given.isdecimal() and int(given) <= _LAST_DEVICE_INDEX else 0
    _C.set_device_alias(rank)
    return rank


def choice() -> selection.Choice:
    """The runtime that serves, or will serve, the device."""
    return _choice


def platform() -> _C.Platform:
    """What the chosen runtime is like."""
    return _C.PLATFORMS[_choice.kind]


def plugin_path() -> str:
    """The chosen runtime's. Raises RuntimeError, with the fix, if there is none."""
    need = f"The {_choice.kind} runtime was chosen because {_choice.reason}"
    return plugins.find(platform(), need, is_runtime=True)


def when_started(action: Callable[[], object]) -> None:
    """Calls `action` as soon as the runtime has started, which may be now or never."""
    # This takes no lock, since it is called within imports, which a thread that starts the runtime may wait for.
    _waiting.append(action)
    if _C.is_started():
        _call_waiting()


def _call_waiting() -> None:
    while True:
        try:
            action = _waiting.pop(0)
        except IndexError:
            return
        action()


@hide_from_dynamo
def start(*, announces: bool = True) -> None:
    """Does nothing once it has succeeded. After a failure, the next use tries again."""
    with _lock:
        if _C.is_started():
            return
        if _deferred_error is not None:
            raise _deferred_error
        explain.read_environment()
        _C.configure_cache(*cache_settings.settings())
        if env.text("TORCH_TPU_CHECK_TARGET") or env.flag("TORCH_TPU_WARM_CACHE", False):
            from systolic._runtime import targets

            targets.check_every_program()
        checks_indices = env.flag("TORCH_TPU_ENABLE_DEBUG_CHECKS", True)
        emulates_precision = not platform().multiplies_in_bf16 and env.flag("TORCH_TPU_EMULATE_PRECISION", False)
        memory_limit = env.byte_count("TORCH_TPU_MEMORY_LIMIT", 0)
        own_buckets = buckets.get_buckets()
        if (sparse_cores := env.text("TORCH_TPU_SPARSE_CORES") or "2") not in ("1", "2", "4"):
            raise ValueError(f"TORCH_TPU_SPARSE_CORES must be 1, 2 or 4, but got {sparse_cores!r}")
        with _start_arguments() as arguments:
            _C.start(
                platform(),
                **arguments,
                checks_indices=checks_indices,
                emulates_precision=emulates_precision,
                memory_limit=memory_limit,
                sparse_cores=int(sparse_cores),
            )
        _C.set_buckets(own_buckets)
        atexit.register(_shut_down)
        _call_waiting()
        if announces and not platform().is_accelerator:
            print(_HOST_NOTICE.format(reason=_choice.reason), file=sys.stderr)


def _start_arguments() -> contextlib.AbstractContextManager[dict[str, Any]]:
    """Gets the machine ready for the plugin, which starts within the block."""
    if platform().forms_slices:
        return _joining_slice()
    if platform().needs_cuda:
        from systolic._runtime import cuda

        return contextlib.nullcontext(cuda.start_arguments(plugin_path, adopt_local_rank()))
    return contextlib.nullcontext({"plugin": plugin_path()})


@contextlib.contextmanager
def _joining_slice() -> Iterator[dict[str, Any]]:
    from systolic._runtime import libtpu

    tpus, plugin = hardware.usable_tpus(), plugin_path()
    libtpu.check_version(plugin)
    variables = libtpu.environment(os.environ, tpus)
    earlier = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield {
            "plugin": plugin,
            "client_options": {"premapped_buffer_size": int(variables["TPU_PREMAPPED_BUFFER_SIZE"])},
        }
    except RuntimeError as error:
        if re.search("already in use|resource busy", str(error)):
            raise RuntimeError(f"{hardware.describe_holders(hardware.holders(tpus))}\n{error}") from None
        if not tpus:
            raise RuntimeError(
                f"{_choice.reason}, but no TPU is on the PCI bus. Unset it to run on the CPU.\n{error}"
            ) from None
        raise
    finally:
        # libtpu has read them. A child process must choose its own device, not inherit ours.
        for name, value in earlier.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


def _shut_down() -> None:
    # What is still compiling is worth finishing for the next process, unless this one is dying or is told to hurry.
    waits = not hasattr(sys, "last_value")
    try:
        if waits:
            _C.settle()
    except KeyboardInterrupt:
        waits = False
    _C.shut_down(waits)
