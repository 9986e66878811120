"""What the shim asks of Python while a profile is taken: the user's line, and the plugin's own profile."""

import json
import re
import socket
import tempfile
import time
import urllib.parse
import warnings
from pathlib import Path
from typing import Any

import torch

from systolic import _C
from systolic._base import env, protobuf
from systolic._base.dynamo import hide_from_dynamo
from systolic._diagnostics import source_line
from systolic._runtime import startup

# Field numbers of ProfileOptions, and of the values in its map of advanced settings.
_LEVELS = {"host_tracer_level": 2, "device_tracer_level": 3, "python_tracer_level": 4}
DEFAULT_LEVELS = {"host_tracer_level": 2, "device_tracer_level": 1, "python_tracer_level": 0}
_VERSION, _HLO_PROTO, _ADVANCED = 5, 7, 12
_VALUE_FIELDS = {str: 1, bool: 2, int: 3}

_destination: Path | None = None


@hide_from_dynamo
def source() -> str:
    """The user's line."""
    return for_trace(str(source_line.current()))


def for_trace(text: str) -> str:
    """PyTorch's trace writer escapes nothing, and rewrites backslashes, so what JSON would escape is replaced."""
    return re.sub(r'["\\\x00-\x1f\ud800-\udfff]', "?", text)


def encode_settings(settings: dict[str, Any]) -> str:
    """As `key:value,...`, with values that no parser on their way can misread."""
    return ",".join(f"{_quoted(key)}:{_quoted(json.dumps(value))}" for key, value in settings.items())


def _quoted(text: str) -> str:
    return urllib.parse.quote(text, safe="")


def _decode_settings(text: str) -> dict[str, Any]:
    settings = {}
    for key, _, quoted in (pair.partition(":") for pair in text.split(",") if pair.strip()):
        value = urllib.parse.unquote(quoted.strip())
        try:
            settings[urllib.parse.unquote(key.strip())] = json.loads(value)
        except ValueError:
            settings[urllib.parse.unquote(key.strip())] = value
    return settings


@hide_from_dynamo
def start(settings_text: str) -> None:
    """Pending ops are launched first, so that the profile is not charged for them."""
    global _destination
    if startup.platform().is_accelerator:
        startup.start()
    if not torch.tpu.is_initialized():  # type: ignore[attr-defined]
        return
    torch.accelerator.current_stream().query()
    settings = DEFAULT_LEVELS | _decode_settings(settings_text)
    base = env.path("TORCH_TPU_PROFILER_OUTPUT_DIR") or settings.pop("run_dir", None) or tempfile.gettempdir()
    settings.pop("run_dir", None)
    name = "_".join(str(part) for part in (socket.gethostname(), settings.pop("worker_rank", None)) if part is not None)
    try:
        if _C.start_plugin_profiler(_profile_options(settings)):
            run = time.strftime("%Y_%m_%d_%H_%M_%S")
            _destination = Path(str(base)).expanduser() / "plugins/profile" / run / f"{name}.xplane.pb"
    except RuntimeError as error:
        warnings.warn(f"No .xplane.pb will be written: {error}", stacklevel=1)


@hide_from_dynamo
def stop() -> None:
    """Waits for the device, but leaves its errors to the next read."""
    global _destination
    if torch.tpu.is_initialized():  # type: ignore[attr-defined]
        (reached := torch.Event("tpu")).record()
        reached.synchronize()
    path, _destination = _destination, None
    if path is None:
        return
    try:
        space = protobuf.without_trailing_zero(_C.stop_plugin_profiler())
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(space)
    except (OSError, RuntimeError) as error:
        warnings.warn(f"{path} was not written: {error}", stacklevel=1)


def _profile_options(settings: dict[str, Any]) -> bytes:
    fields = [protobuf.field(_VERSION, 1), protobuf.field(_HLO_PROTO, 1)]
    for key, value in settings.items():
        if key in _LEVELS:
            fields.append(protobuf.field(_LEVELS[key], int(value)))
        else:
            known = value if type(value) in _VALUE_FIELDS else str(value)
            wrapped = protobuf.field(_VALUE_FIELDS[type(known)], known)
            fields.append(protobuf.field(_ADVANCED, protobuf.field(1, key) + protobuf.field(2, wrapped)))
    return b"".join(fields)
