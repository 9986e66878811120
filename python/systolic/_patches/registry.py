"""Applies each row of the table when its time has come, and remembers what became of it."""

import importlib
import importlib.abc
import importlib.machinery
import pkgutil
import sys
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from systolic._patches.table import PATCHES, Patch, When
from systolic._runtime import accelerator, startup

_outcomes: dict[Patch, str] = {}
# By the name of a module that has not been imported, the patches that wait for it.
_waiting: dict[str, list[Patch]] = {}


def install() -> None:
    """Called once, when the device is registered."""
    sys.meta_path.insert(0, _Finder())
    for patch in PATCHES:
        module = patch.after or patch.module
        if not patch.is_needed():
            _outcomes[patch] = "not needed"
        elif patch.when is When.REQUESTED:
            continue
        elif module not in sys.modules:
            _waiting.setdefault(module, []).append(patch)
        elif _is_importing_torch(sys.modules[module]):
            _waiting.setdefault(module, []).append(patch)
            sys.modules[module].__spec__.__class__ = _WatchedSpec
        else:
            _schedule(patch)


def request(name: str, function: Callable[[ModuleType], None] | None = None) -> None:
    """Applies a patch that an integration asks for, which may bring its own function."""
    _apply(next(patch for patch in PATCHES if patch.name == name), function)


def outcome_of(patch: Patch) -> str:
    """One of "applied", "waiting" and "not needed", or else why it failed."""
    return _outcomes.get(patch, "waiting")


def check_targets(patch: Patch) -> None:
    """Raises AttributeError or ImportError if one has moved. This imports their modules."""
    for target in patch.targets:
        pkgutil.resolve_name(target)


def _is_importing_torch(module: ModuleType) -> bool:
    """Such a module has yet to define its targets. torch itself has defined them all before it registers the device."""
    return module is not torch and getattr(module.__spec__, "_initializing", False)


def _schedule_waiting(module: str) -> None:
    for patch in _waiting.pop(module, ()):
        _schedule(patch)


def _schedule(patch: Patch) -> None:
    if patch.when is When.ACCELERATOR:
        accelerator.when_chosen(lambda: _apply(patch))
    elif patch.when is When.STARTED:
        startup.when_started(lambda: _apply(patch))
    else:
        _apply(patch)


def _apply(patch: Patch, function: Callable[[ModuleType], None] | None = None) -> None:
    try:
        check_targets(patch)
        (function or pkgutil.resolve_name(f"{__package__}.{patch.name}"))(sys.modules[patch.module])
    except (AttributeError, ImportError) as error:
        _outcomes[patch] = f"failed: {error}"
        # A program that never uses the device has no need to hear of it.
        message = f'Systolic could not add "tpu" to this version of {patch.module}: {error}'
        accelerator.when_chosen(lambda: _report(patch, message))
    else:
        _outcomes[patch] = "applied"


def _report(patch: Patch, message: str) -> None:
    if harm := patch.harm_without():
        raise RuntimeError(f"{message}. {harm}, so install {patch.versions}")
    warnings.warn(f"{message}. It was written for {patch.versions}", stacklevel=1)


class _Finder(importlib.abc.MetaPathFinder):
    """Python has no hook for the end of an import, so this wraps the loader of each module that a patch waits for."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        if name not in _waiting:
            return None
        later = [finder for finder in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(finder, "find_spec")]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec and spec.loader:
            spec.loader = _Loader(spec.loader)
        return spec


class _Loader(importlib.abc.Loader):
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        _schedule_waiting(module.__name__)


class _WatchedSpec(importlib.machinery.ModuleSpec):
    """For a module whose loader is already running. The import's last act is to clear this flag of the spec's."""

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        if name == "_initializing" and not value and self.name in sys.modules:
            _schedule_waiting(self.name)
