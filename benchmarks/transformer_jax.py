"""The model of transformer_torch as one would write it in JAX: one jitted step that donates its state."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from torch import nn

from benchmarks.transformer_torch import ADAMW, HEADS, LAYERS, NORM_EPSILON, Transformer

Weights = dict[str, jax.Array]


class State(NamedTuple):
    weights: Weights
    mean: Weights
    variance: Weights
    step: jax.Array


def initial_state(model: Transformer) -> State:
    """Starts from the PyTorch model's weights, with the matrices as JAX keeps them: inputs by outputs."""
    matrices = {f"{name}.weight" for name, module in model.named_modules() if isinstance(module, nn.Linear)}
    weights = {
        name: jnp.array((value.T if name in matrices else value).numpy()) for name, value in model.state_dict().items()
    }
    mean, variance = (jax.tree.map(jnp.zeros_like, weights) for _ in range(2))
    return State(weights, mean, variance, jnp.zeros((), jnp.int32))


def linear(weights: Weights, name: str, x: jax.Array) -> jax.Array:
    return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]


def norm(weights: Weights, name: str, x: jax.Array) -> jax.Array:
    return jax.nn.standardize(x, epsilon=NORM_EPSILON) * weights[f"{name}.weight"] + weights[f"{name}.bias"]


def block(weights: Weights, name: str, x: jax.Array) -> jax.Array:
    parts = jnp.split(linear(weights, f"{name}.qkv", norm(weights, f"{name}.attention_norm", x)), 3, -1)
    query, key, value = (part.reshape(*x.shape[:2], HEADS, -1) for part in parts)
    attended = jax.nn.dot_product_attention(query, key, value, is_causal=True)
    x = x + linear(weights, f"{name}.project", attended.reshape(x.shape))
    hidden = jax.nn.gelu(linear(weights, f"{name}.up", norm(weights, f"{name}.mlp_norm", x)), approximate=True)
    return x + linear(weights, f"{name}.down", hidden)


def loss_of(weights: Weights, tokens: jax.Array, targets: jax.Array) -> jax.Array:
    x = weights["embedding.weight"][tokens] + weights["positions"]
    for layer in range(LAYERS):
        x = block(weights, f"blocks.{layer}", x)
    log_probabilities = jax.nn.log_softmax(linear(weights, "head", norm(weights, "final_norm", x)))
    return -jnp.take_along_axis(log_probabilities, targets[..., None], -1).mean()


@functools.partial(jax.jit, donate_argnums=0)
def train_step(state: State, tokens: jax.Array, targets: jax.Array) -> tuple[State, jax.Array]:
    loss, gradients = jax.value_and_grad(loss_of)(state.weights, tokens, targets)
    beta1, beta2 = ADAMW["betas"]
    step = state.step + 1
    mean = jax.tree.map(lambda old, new: beta1 * old + (1 - beta1) * new, state.mean, gradients)
    variance = jax.tree.map(lambda old, new: beta2 * old + (1 - beta2) * new * new, state.variance, gradients)

    def update(weight: jax.Array, mean: jax.Array, variance: jax.Array) -> jax.Array:
        direction = mean / (1 - beta1**step) / (jnp.sqrt(variance / (1 - beta2**step)) + ADAMW["eps"])
        return weight - ADAMW["lr"] * (direction + ADAMW["weight_decay"] * weight)

    return State(jax.tree.map(update, state.weights, mean, variance), mean, variance, step), loss
