"""Each process that imports VeRL imports this. Without a TPU or a chosen platform, VeRL chooses as usual."""

import os
import pkgutil
import warnings

import torch

_NAME = "tpu"


def _is_chosen() -> bool:
    if getattr(getattr(torch, "tpu", None), "__name__", None) != "systolic.tpu":
        return False
    from systolic._runtime import startup

    # Earlier use of the device does not count, since the job's other processes would not know of it.
    wanted = os.environ.get("VERL_PLATFORM", "").strip().lower() or _NAME
    return wanted == _NAME and not startup.choice().is_default


def _register() -> None:
    from verl.plugin.platform import set_platform

    from systolic.integrations.verl.platform import TpuPlatform

    # VeRL's other modules read the platform as they are imported.
    set_platform(TpuPlatform())

    from verl.workers.rollout.replica import RolloutReplicaRegistry

    # The engines register themselves, since one of them may be what is importing VeRL.
    from systolic.integrations.verl import checkpoint_engine, engine, hooks  # noqa: F401

    RolloutReplicaRegistry.register("vllm", lambda: pkgutil.resolve_name(f"{__package__}.rollout:Replica"))
    hooks.register()


if _is_chosen():
    try:
        _register()
    except (AttributeError, ImportError) as error:
        # VeRL would hide the error.
        warnings.warn(f'Systolic could not add "tpu" to VeRL: {error}. It was written for verl 0.9', stacklevel=1)
