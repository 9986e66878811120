"""The machines that can be compiled for without having one, and the setting up of their compilers."""

import functools
import os

from systolic import _C, _shims
from systolic._base import env
from systolic._runtime import cuda, libtpu, plugins, startup


def find(name: str) -> _C.OfflineTarget:
    """Raises ValueError, listing the known targets, for any other name."""
    if not isinstance(name, str):
        raise TypeError(f'target must be a name such as "v6e-1", but got {name!r}')
    usual = name.strip().lower().replace("v5litepod", "v5e").replace("\0", " ")
    return _C.find_target("h100" if usual == "h100-1" else usual)


def prepare(name: str) -> _C.OfflineTarget:
    """The same, with its compiler ready for use."""
    target = find(name)
    _set_compiler(target.platform.name)
    return target


def check_every_program() -> None:
    """Obeys TORCH_TPU_CHECK_TARGET and TORCH_TPU_WARM_CACHE."""
    try:
        targets = [prepare(name) for name in env.words("TORCH_TPU_CHECK_TARGET")]
    except ValueError as error:
        raise ValueError(f"TORCH_TPU_CHECK_TARGET: {error}") from None
    warms = env.flag("TORCH_TPU_WARM_CACHE", False)
    if warms and not any(target.platform.compiles_ahead for target in targets):
        raise ValueError(
            "TORCH_TPU_WARM_CACHE needs TORCH_TPU_CHECK_TARGET to name the TPU that it is for, such as v6e-1"
        )
    _C.configure_checks(list(dict.fromkeys(target.name for target in targets)), warms)


@functools.cache
def _set_compiler(name: str) -> None:
    platform = _C.PLATFORMS[name]
    need = f"A program is to be compiled for {platform.hardware}"
    plugin = plugins.find(platform, need, is_runtime=platform is startup.platform())
    libtpu.check_version(plugin)
    toolkit = cuda.toolkit() if platform.needs_cuda else None
    slice_flags = libtpu.with_slice_flags(os.environ.get("LIBTPU_INIT_ARGS", ""))
    _C.set_offline_compiler(platform, str(_shims.WORKER), plugin, toolkit, slice_flags)
