"""The workloads as one would write them in JAX, each a step from its state and inputs to its next state and result."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import Array, lax
from torch import nn

from benchmarks.workloads import torch_models as spec

Tree = dict[str, Array]
# Takes the weights, the buffers, which it may update, and the inputs.
Model = Callable[..., Array]
NORM_MOMENTUM = 0.1


def chain(_weights: Tree, _buffers: Tree, x: Array, y: Array) -> Array:
    for _ in range(spec.CHAIN_LINKS):
        x = jax.nn.relu(x * y + 0.5) - y
    return x.mean()


def cross_entropy(logits: Array, labels: Array) -> Array:
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[..., None], -1).mean()


def linear(weights: Tree, name: str, x: Array) -> Array:
    x = x @ weights[f"{name}.weight"]
    return x + weights[f"{name}.bias"] if f"{name}.bias" in weights else x


def mlp(weights: Tree, _buffers: Tree, x: Array, labels: Array) -> Array:
    last = len(weights) // 2 - 1
    for layer in range(last):
        x = jax.nn.relu(linear(weights, f"layers.{layer}", x))
    return cross_entropy(linear(weights, f"layers.{last}", x), labels)


def rms_norm(weights: Tree, name: str, x: Array) -> Array:
    wide = x.astype(jnp.float32)
    normed = wide * lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + spec.NORM_EPSILON)
    return normed.astype(x.dtype) * weights[f"{name}.weight"]


def rotate(x: Array, positions: Array) -> Array:
    half = x.shape[-1] // 2
    angles = positions[:, None, None] * spec.ROPE_BASE ** (jnp.arange(half) / -half)
    cos, sin = jnp.cos(angles).astype(x.dtype), jnp.sin(angles).astype(x.dtype)
    first, second = jnp.split(x, 2, -1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)


def llama_hidden(sizes: spec.LlamaSizes, weights: Tree, buffers: Tree, x: Array, positions: Array) -> Array:
    for layer in (f"layers.{number}" for number in range(sizes.layers)):
        normed = rms_norm(weights, f"{layer}.attention_norm", x)
        query, key, value = (
            linear(weights, f"{layer}.{name}", normed).reshape(*x.shape[:2], -1, sizes.width // sizes.heads)
            for name in ("query", "key", "value")
        )
        query, key, mask = rotate(query, positions), rotate(key, positions), None
        for name, new in ((f"{layer}.keys", key), (f"{layer}.values", value)) if buffers else ():
            buffers[name] = lax.dynamic_update_slice_in_dim(buffers[name], new, positions[0], 1)
        if len(positions) == 1:
            key, value = buffers[f"{layer}.keys"], buffers[f"{layer}.values"]
            mask = (jnp.arange(key.shape[1]) <= positions[0])[None, None, None]
        attended = jax.nn.dot_product_attention(query, key, value, mask=mask, is_causal=mask is None)
        x = x + linear(weights, f"{layer}.output", attended.reshape(x.shape))
        normed = rms_norm(weights, f"{layer}.mlp_norm", x)
        gated = jax.nn.silu(linear(weights, f"{layer}.gate", normed)) * linear(weights, f"{layer}.up", normed)
        x = x + linear(weights, f"{layer}.down", gated)
    return rms_norm(weights, "norm", x)


def llama_training(
    hidden: Model, weights: Tree, buffers: Tree, tokens: Array, positions: Array, targets: Array
) -> Array:
    logits = linear(weights, "head", hidden(weights, buffers, weights["embedding.weight"][tokens], positions))
    return cross_entropy(logits.astype(jnp.float32), targets)


def llama_serving(hidden: Model, weights: Tree, buffers: Tree, tokens: Array, positions: Array) -> Array:
    return linear(weights, "head", hidden(weights, buffers, weights["embedding.weight"][tokens], positions)[:, -1]).max(
        -1
    )


def llama_attribution(hidden: Model, weights: Tree, buffers: Tree, tokens: Array, positions: Array) -> Array:
    embedded = weights["embedding.weight"][tokens]
    shares = jnp.arange(1, spec.PATH_STEPS + 1, dtype=embedded.dtype) / spec.PATH_STEPS
    gradient = jax.grad(lambda x: linear(weights, "head", hidden(weights, buffers, x, positions)[:, -1])[:, 0].sum())
    return (gradient(shares[:, None, None] * embedded).mean(0) * embedded).sum(-1)


def experts(weights: Tree, _buffers: Tree, x: Array) -> Array:
    count, width = weights["up"].shape[:2]
    room = 2 * spec.CHOSEN_EXPERTS * len(x) // count
    gates, chosen = lax.top_k(jax.nn.softmax(linear(weights, "router", x)), spec.CHOSEN_EXPERTS)
    chosen = chosen.reshape(-1)
    arrivals = jax.nn.one_hot(chosen, count, dtype=jnp.int32).cumsum(0)
    place = jnp.take_along_axis(arrivals, chosen[:, None], 1)[:, 0] - 1
    fits, slots = place < room, chosen * room + jnp.minimum(place, room - 1)
    sent = jnp.repeat(x, spec.CHOSEN_EXPERTS, 0) * fits[:, None]
    inboxes = jnp.zeros((count * room, width), x.dtype).at[slots].add(sent).reshape(count, room, width)
    answers = (jax.nn.silu(inboxes @ weights["up"]) @ weights["down"]).reshape(-1, width)[slots]
    mixed = (answers * (gates.reshape(-1) * fits)[:, None]).reshape(-1, spec.CHOSEN_EXPERTS, width).sum(1)
    return jnp.square(x + mixed).mean()


def convolve(weights: Tree, name: str, x: Array, stride: int = 1) -> Array:
    kernel = weights[f"{name}.weight"]
    padding = [(len(kernel) // 2,) * 2] * 2
    return lax.conv_general_dilated(x, kernel, (stride,) * 2, padding, dimension_numbers=("NHWC", "HWIO", "NHWC"))


def batch_norm(weights: Tree, buffers: Tree, name: str, x: Array) -> Array:
    """As Flax computes it."""
    wide = x.astype(jnp.float32)
    mean = wide.mean((0, 1, 2))
    variance = jnp.maximum(0, jnp.square(wide).mean((0, 1, 2)) - jnp.square(mean))
    for kept, new in ((f"{name}.running_mean", mean), (f"{name}.running_var", variance)):
        buffers[kept] = ((1 - NORM_MOMENTUM) * buffers[kept] + NORM_MOMENTUM * new).astype(x.dtype)
    scale = lax.rsqrt(variance + spec.NORM_EPSILON) * weights[f"{name}.weight"]
    return ((wide - mean) * scale + weights[f"{name}.bias"]).astype(x.dtype)


def resnet(weights: Tree, buffers: Tree, images: Array, labels: Array) -> Array:
    x = jax.nn.relu(batch_norm(weights, buffers, "norm", convolve(weights, "stem", images)))
    x = lax.reduce_window(x, -jnp.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), [(0, 0), (1, 1), (1, 1), (0, 0)])
    for block in sorted(name.removesuffix(".first.weight") for name in weights if name.endswith(".first.weight")):
        stride = 2 if f"{block}.shortcut.weight" in weights else 1
        y = batch_norm(weights, buffers, f"{block}.first_norm", convolve(weights, f"{block}.first", x, stride))
        y = batch_norm(weights, buffers, f"{block}.second_norm", convolve(weights, f"{block}.second", jax.nn.relu(y)))
        x = jax.nn.relu(y + (convolve(weights, f"{block}.shortcut", x, 2) if stride == 2 else x))
    return cross_entropy(linear(weights, "head", x.mean((1, 2))), labels)


def adam(weights: Tree, gradients: Tree, memory: dict[str, Any]) -> tuple[Tree, dict[str, Any]]:
    (beta1, beta2), step = spec.ADAM["betas"], memory["step"] + 1
    mean = jax.tree.map(lambda old, new: beta1 * old + (1 - beta1) * new, memory["mean"], gradients)
    variance = jax.tree.map(lambda old, new: beta2 * old + (1 - beta2) * new * new, memory["variance"], gradients)

    def update(weight: Array, mean: Array, variance: Array) -> Array:
        first, second = ((1 - beta**step).astype(weight.dtype) for beta in (beta1, beta2))
        return weight - spec.ADAM["lr"] * (mean / first) / (jnp.sqrt(variance / second) + spec.ADAM["eps"])

    return jax.tree.map(update, weights, mean, variance), {"step": step, "mean": mean, "variance": variance}


def sgd(weights: Tree, gradients: Tree, memory: dict[str, Any]) -> tuple[Tree, dict[str, Any]]:
    mean = jax.tree.map(lambda old, new: spec.SGD["momentum"] * old + new, memory["mean"], gradients)
    return jax.tree.map(lambda weight, move: weight - spec.SGD["lr"] * move, weights, mean), {"mean": mean}


def _model_for(module: nn.Module) -> Model:
    if not isinstance(module, spec.Llama):
        return {spec.Chain: chain, spec.Mlp: mlp, spec.Experts: experts, spec.ResNet: resnet}[type(module)]
    uses = {
        spec.LlamaTraining: llama_training,
        spec.LlamaServing: llama_serving,
        spec.LlamaAttribution: llama_attribution,
    }
    return functools.partial(uses[type(module)], functools.partial(llama_hidden, module.sizes))


def step_for(workload: spec.Workload) -> Callable[[Any, Any], tuple[Any, Array]]:
    """A step takes the state that it replaces, and the arguments that it only reads."""
    model = _model_for(workload.model)

    def run(weights: Tree, buffers: Tree, inputs: list[Array]) -> tuple[Array, Tree]:
        buffers = dict(buffers)
        return model(weights, buffers, *inputs), buffers

    def infer(buffers: Tree, fixed: tuple[Tree, list[Array]]) -> tuple[Tree, Array]:
        return run(fixed[0], buffers, fixed[1])[::-1]

    def train(state: tuple[Tree, Tree, dict[str, Any]], inputs: list[Array]) -> tuple[Any, Array]:
        (loss, buffers), gradients = jax.value_and_grad(run, has_aux=True)(*state[:2], inputs)
        weights, memory = {"adam": adam, "sgd": sgd}[workload.optimizer](state[0], gradients, state[2])
        return (weights, buffers, memory), loss

    return train if workload.optimizer else infer


def arguments_for(workload: spec.Workload) -> tuple[Any, Any]:
    """The step's two, as PyTorch's tensors in JAX's usual layouts and types."""
    weights, buffers = {}, {}
    for path, module in workload.model.named_modules():
        for name, weight in module.named_parameters(path, recurse=False):
            order = {nn.Linear: (1, 0), nn.Conv2d: (2, 3, 1, 0)}.get(type(module)) if weight.dim() > 1 else None
            weights[name] = (weight.permute(order) if order else weight).detach().contiguous()
        for name, buffer in module.named_buffers(path, recurse=False):
            if buffer.is_floating_point():
                buffers[name] = buffer.transpose(1, 2).contiguous() if buffer.dim() == 4 else buffer
    inputs = [each.permute(0, 2, 3, 1).contiguous() if each.dim() == 4 else each for each in workload.inputs]
    inputs = [each if each.is_floating_point() else each.int() for each in inputs]
    if not workload.optimizer:
        return buffers, (weights, inputs)
    memory = {"mean": jax.tree.map(torch.zeros_like, weights)}
    if workload.optimizer == "adam":
        memory |= {
            "variance": jax.tree.map(torch.zeros_like, weights),
            "step": inputs[0].new_zeros((), dtype=torch.int32),
        }
    return (weights, buffers, memory), inputs
