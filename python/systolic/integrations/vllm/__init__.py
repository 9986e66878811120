"""A platform plugin for vLLM, which finds it by an entry point: `vllm serve MODEL` then runs on the device."""


def register() -> str | None:
    """Names the platform's class, or nothing where the device is not registered, so that vLLM chooses as usual."""
    import torch

    if getattr(getattr(torch, "tpu", None), "__name__", None) != "systolic.tpu":
        return None
    return "systolic.integrations.vllm.platform.SystolicPlatform"
