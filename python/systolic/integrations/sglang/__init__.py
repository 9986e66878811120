"""A platform plugin for SGLang, which finds it by two entry points: `sglang serve MODEL` then runs on the device."""


def register() -> str | None:
    """Names the platform's class, or nothing where the device is not registered, so that SGLang chooses as usual."""
    import torch

    if getattr(getattr(torch, "tpu", None), "__name__", None) != "systolic.tpu":
        return None
    return "systolic.integrations.sglang.platform.SystolicPlatform"


def register_hooks() -> None:
    """Does nothing unless SGLang has chosen our platform."""
    from sglang.srt.platforms import current_platform

    if type(current_platform).__module__.startswith(__name__):
        from systolic.integrations.sglang import hooks

        hooks.register()
