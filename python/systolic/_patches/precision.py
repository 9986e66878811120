"""Connects PyTorch's settings for precision to the device.

Those start at full precision and also govern the CPU, so they cannot hold the device's default. The device therefore
follows the calls that change them, and not their values.
"""

import functools
import warnings
from typing import Any, NamedTuple

import torch

from systolic import _C
from systolic._runtime import accelerator, startup
from systolic._runtime.modes import Precision

_LEVELS = {"medium": Precision.DEFAULT, "high": Precision.HIGH, "highest": Precision.HIGHEST}
_NAMES = {level.value: name for name, level in _LEVELS.items()}
_LEVELS_OF_FLAGS = {"bf16": Precision.DEFAULT, "tf32": Precision.HIGH, "ieee": Precision.HIGHEST}
_SLOWDOWNS = {Precision.HIGH: 3, Precision.HIGHEST: 6}


class _Asked(NamedTuple):
    """By the last `set_float32_matmul_precision`, and by the flags under `torch.backends` that were set since."""

    level: Precision = Precision.DEFAULT
    flags: tuple[tuple[str, Precision], ...] = ()


_asked = _Asked()
# A name alone cannot restore both the device and the CPU, since "medium" would lower the CPU from its default. So the
# getter returns a string object of its own for each name, setting of PyTorch's and setting of ours.
_answers: dict[tuple[str, str, _Asked], str] = {}
_has_warned = False


def _level_of(asked: _Asked) -> Precision:
    return max((level for _, level in asked.flags), key=lambda level: level.value, default=asked.level)


def _ask(asked: _Asked) -> None:
    global _asked
    _asked = asked
    level = _level_of(asked)
    _C.set_default_precision(level.value)
    _warn_if_slow(level)


def follow_matmul_precision(_module: Any) -> None:
    get_own, set_own = torch.get_float32_matmul_precision, torch.set_float32_matmul_precision

    @functools.wraps(get_own)
    def get_float32_matmul_precision() -> str:
        try:
            own = get_own()
        except RuntimeError:
            # PyTorch has no answer once the flags disagree with its setting, but the device has one.
            if accelerator.is_hidden:
                raise
            own = {"bf16": "medium", "tf32": "high"}.get(
                torch._C._get_fp32_precision_getter("mkldnn", "matmul"), "highest"
            )
        name = own if accelerator.is_hidden else _NAMES[_C.precision()]
        return _answers.setdefault((name, own, _asked), name.encode().decode())

    @functools.wraps(set_own)
    def set_float32_matmul_precision(precision: str) -> None:
        if saved := next((key for key, answer in list(_answers.items()) if answer is precision), None):
            set_own(saved[1])
            _ask(saved[2])
            return
        set_own(precision)
        # PyTorch ignores the case, and only warns of a name that it does not know.
        if precision.lower() in _LEVELS:
            _ask(_Asked(_LEVELS[precision.lower()]))

    torch.get_float32_matmul_precision = get_float32_matmul_precision
    torch.set_float32_matmul_precision = set_float32_matmul_precision


def _note_flag(name: str, level: Precision | None) -> None:
    others = tuple(flag for flag in _asked.flags if flag[0] != name)
    _ask(_asked._replace(flags=others if level is None else (*others, (name, level))))


def follow_flags(_module: Any) -> None:
    """The device takes the most precise of the general flag and CUDA's. Those under `mkldnn` are the CPU's alone."""
    matmul: Any = type(torch.backends.cuda.matmul)
    get_for_matmul, set_for_matmul = matmul.__getattr__, matmul.__setattr__
    set_flag = torch._C._set_fp32_precision_setter

    # Dynamo saves and restores this flag around each trace by calling `set_flag`, which must not count as asking.
    def setting_for_matmul(self: Any, name: str, value: Any) -> None:
        set_for_matmul(self, name, value)
        if name == "fp32_precision":
            _note_flag("matmul", _LEVELS_OF_FLAGS.get(value))
        elif name == "allow_tf32":
            # Allowing never makes the device slower, so that saving and restoring the flag changes nothing.
            allowed = Precision.HIGH if _asked.level is Precision.HIGHEST else None
            _note_flag("matmul", allowed if value else Precision.HIGHEST)

    def getting_for_matmul(self: Any, name: str) -> Any:
        if name == "allow_tf32" and not accelerator.is_hidden:
            return _level_of(_asked) is not Precision.HIGHEST
        return get_for_matmul(self, name)

    def setting_flag(backend: str, op: str, value: str) -> Any:
        result = set_flag(backend, op, value)
        if backend == "generic":
            _note_flag(backend, _LEVELS_OF_FLAGS.get(value))
        elif backend == "cuda" and op != "matmul":
            # TF32 is cuDNN's default, so setting that again asks for nothing.
            _note_flag(op, Precision.HIGHEST if value == "ieee" else None)
        return result

    matmul.__getattr__ = getting_for_matmul
    matmul.__setattr__ = setting_for_matmul
    torch._C._set_fp32_precision_setter = setting_flag


def follow_cudnn(cudnn: Any) -> None:
    set_flag = torch._C._set_cudnn_allow_tf32

    def setting_flag(allowed: bool) -> None:
        set_flag(allowed)
        for op in ("conv", "rnn"):
            _note_flag(op, None if allowed else Precision.HIGHEST)

    # The attribute holds its own reference to the function that `cudnn.flags` calls.
    torch._C._set_cudnn_allow_tf32 = vars(cudnn.CudnnModule)["allow_tf32"].setter = setting_flag  # type: ignore[assignment]


def _warn_if_slow(level: Precision) -> None:
    global _has_warned
    if level in _SLOWDOWNS and startup.platform().multiplies_in_bf16 and not _has_warned:
        _has_warned = True
        warnings.warn(
            f'At precision "{_NAMES[level.value]}", a TPU spends {_SLOWDOWNS[level]} bfloat16 passes on each float32 '
            'matrix product and convolution. At its default, "medium", it spends one.',
            stacklevel=4,
        )
