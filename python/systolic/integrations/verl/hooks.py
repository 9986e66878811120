"""The changes to VeRL for which it has no registry."""

import functools
import logging
from types import ModuleType
from typing import Any

from verl.single_controller.ray.base import RayWorkerGroup, ResourcePoolManager

from systolic._patches import registry
from systolic.integrations.verl import limits, placement


def register() -> None:
    registry.request("verl hooks", _apply)


def _apply(config_module: ModuleType) -> None:
    _check_configs(config_module)
    _form_slices()
    _mend_log_call()
    # VeRL's own counts GPUs and NPUs alone.
    ResourcePoolManager._check_resource_available = placement.check_supply


def _check_configs(module: Any) -> None:
    validate = module.validate_config

    @functools.wraps(validate)
    def validate_config(config: Any, *arguments: object, **options: object) -> None:
        limits.check_config(config)
        validate(config, *arguments, **options)

    module.validate_config = validate_config


def _form_slices() -> None:
    start = RayWorkerGroup._init_with_resource_pool

    @functools.wraps(start)
    def start_as_slice(group: Any, *arguments: object, **options: object) -> None:
        start(group, *arguments, **options)
        if group.use_gpu:
            placement.form_slice(group.workers)

    RayWorkerGroup._init_with_resource_pool = start_as_slice


def _mend_log_call() -> None:
    """Without a hybrid engine, VeRL 0.9.1 passes `flush` to this logger, which raises TypeError on any device."""
    logger: Any = logging.getLogger("verl.trainer.ppo.v1.trainer_separate_async")
    info = logger.info

    def info_without_flush(*arguments: object, flush: bool = False, **options: object) -> None:
        info(*arguments, **options)

    logger.info = info_without_flush
