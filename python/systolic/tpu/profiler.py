"""`torch.tpu.profiler`: settings for the TPU's own profiler, which `torch.profiler.profile` drives."""

import os
from collections.abc import Mapping
from typing import Any

from torch._C._profiler import _ExperimentalConfig

from systolic import _profiling

__all__ = ["TpuProfilerConfig"]


class TpuProfilerConfig(_ExperimentalConfig):
    """Pass it to `torch.profiler.profile` as `experimental_config`.

    `experimental_options` are handed to libtpu, and with them `check_experimental_options`.
    """

    def __init__(
        self,
        *,
        host_tracer_level: int = 2,
        device_tracer_level: int = 1,
        python_tracer_level: int = 0,
        run_dir: str | os.PathLike[str] | None = None,
        worker_rank: str | None = None,
        experimental_options: Mapping[str, int | bool | str] | None = None,
        check_experimental_options: bool = True,
    ) -> None:
        settings: dict[str, Any] = {}
        for key, value in (experimental_options or {}).items():
            _check_name("an option's name", key, ":,")
            if not isinstance(value, int | str):
                raise TypeError(f"the option {key} must be an int, a bool or a str, but got {value!r}")
            settings[key] = value
        if settings:
            settings["check_experimental_options"] = bool(check_experimental_options)
        for name, level, most in (
            ("host_tracer_level", host_tracer_level, 3),
            ("device_tracer_level", device_tracer_level, 1),
            ("python_tracer_level", python_tracer_level, 1),
        ):
            if not isinstance(level, int) or not 0 <= level <= most:
                raise ValueError(f"{name} must be an int from 0 to {most}, but got {level!r}")
            settings[name] = level
        if run_dir is not None:
            settings["run_dir"] = os.fspath(run_dir)
        if worker_rank is not None:
            settings["worker_rank"] = _check_name("worker_rank", worker_rank, ":,/\0")
        super().__init__(custom_profiler_config=_profiling.encode_settings(settings))


def _check_name(what: str, name: str, forbidden: str) -> str:
    if not isinstance(name, str):
        raise TypeError(f"{what} must be a str, but got {name!r}")
    if not name or any(character in name for character in forbidden):
        raise ValueError(f"{what} must not be empty, nor hold any of {forbidden!r}, but got {name!r}")
    return name
