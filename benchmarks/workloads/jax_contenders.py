"""One step of a workload in JAX: under its own runtime, or as its program on ours."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import torch

from benchmarks.workloads import jax_models, torch_models
from benchmarks.workloads.contenders import Step


def _as_array(tensor: torch.Tensor) -> jax.Array:
    """NumPy has no bfloat16 of its own, so that travels as its bits."""
    if tensor.dtype == torch.bfloat16:
        return jnp.array(tensor.view(torch.int16).numpy().view(jnp.bfloat16))
    return jnp.array(tensor.numpy())


def jit_step(workload: torch_models.Workload, before_waiting: Callable[[], None] = lambda: None) -> Step:
    state, fixed = jax.tree.map(_as_array, jax_models.arguments_for(workload))
    jitted = jax.jit(jax_models.step_for(workload), donate_argnums=0)

    def step() -> list[float]:
        nonlocal state
        state, result = jitted(state, fixed)
        before_waiting()
        return jax.device_get(result).astype(float).flatten().tolist()

    return step


def as_torch_function(workload: torch_models.Workload, title: str) -> tuple[Callable[..., torch.Tensor], list[Any]]:
    """JAX's program as a function of tensors, which updates its state in place, and the tensors to call it with."""
    leaves, structure = jax.tree.flatten(jax_models.arguments_for(workload))
    step = jax_models.step_for(workload)

    @torch.tpu.pallas.jax_op(f"benchmarks::{title}")
    def flat(arrays: list[jax.Array]) -> list[jax.Array]:
        return jax.tree.leaves(step(*jax.tree.unflatten(structure, arrays)))

    def function(*tensors: torch.Tensor) -> torch.Tensor:
        *state, result = flat(list(tensors))
        for old, new in zip(tensors, state, strict=False):
            old.copy_(new)
        return result

    return function, leaves


def on_our_plugin_step(name: str) -> Step:
    """A recording is called with no Python between its arguments and its launch."""
    from systolic.recording import Recording

    function, leaves = as_torch_function(torch_models.build(name), name)
    tensors = [each.to("tpu") for each in leaves]
    program = Recording(function, *tensors)
    return lambda: program(*tensors).cpu().flatten().tolist()
