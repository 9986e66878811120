"""Starts the runtime, at the first use of the device."""

import atexit
import sys
import threading
from pathlib import Path

from torch.optim.optimizer import register_optimizer_step_post_hook

from systolic import _C, _cache, _env, _explain, _platform

_HOST_NOTICE = (
    'Systolic: device "tpu" is running on this machine\'s CPU, through XLA, because {reason}. '
    "Results are real; timings are not a TPU's."
)

_lock = threading.RLock()
_choice: _platform.Choice
# A bad variable must not break `import torch`, so its error waits for the first use.
_deferred_error: ValueError | None = None


def prepare(choice: _platform.Choice) -> None:
    """Reads what must be known before the start."""
    global _choice, _deferred_error
    _choice = choice
    try:
        blocks = _env.flag("TORCH_TPU_LAUNCH_BLOCKING", False)
        fuses = _env.flag("TORCH_TPU_DEFER_AND_FUSE", False)
    except ValueError as error:
        _deferred_error = error
    else:
        _C.set_default_mode(_C.MODE_DEBUG if blocks else _C.MODE_FUSE if fuses else _C.MODE_STRICT)


def choice() -> _platform.Choice:
    """The runtime that serves, or will serve, the device."""
    return _choice


def start() -> None:
    """Does nothing once it has succeeded. After a failure, the next use tries again."""
    with _lock:
        if _C.is_started():
            return
        if _deferred_error is not None:
            raise _deferred_error
        _explain.read_environment()
        plugin = _platform.plugin_path(_choice)
        _C.configure_cache(*_cache.settings())
        _configure_checks()
        checks_indices = _env.flag("TORCH_TPU_ENABLE_DEBUG_CHECKS", True)
        emulates_precision = _choice.kind == "host" and _env.flag("TORCH_TPU_EMULATE_PRECISION", False)
        _C.start(plugin, checks_indices, emulates_precision, _env.byte_count("TORCH_TPU_MEMORY_LIMIT", 0))
        atexit.register(_shut_down)
        register_optimizer_step_post_hook(_after_optimizer_step)
        if _choice.kind == "host" and _C.runtime_info()[0] == "cpu":
            print(_HOST_NOTICE.format(reason=_choice.reason), file=sys.stderr)


def _shut_down() -> None:
    # What is still compiling is worth finishing for the next process, unless this one is dying or is told to hurry.
    waits = not hasattr(sys, "last_value")
    try:
        if waits:
            _C.settle()
    except KeyboardInterrupt:
        waits = False
    _C.shut_down(waits)


def _configure_checks() -> None:
    targets = _env.text("TORCH_TPU_CHECK_TARGET")
    if targets is not None:
        worker = Path(_C.__file__).with_name("systolic-check-worker")
        _C.configure_checks(targets, str(worker), _platform.libtpu_path())


def _after_optimizer_step(*_: object) -> None:
    # Left pending, the update would join the next forward pass, and the first steps would each be a new program.
    if not sys.modules["torch"].compiler.is_compiling():
        _C.end_optimizer_step()
