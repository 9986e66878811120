"""One training step of a transformer, with AdamW, against the same model written in JAX."""

import copy
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import torch
from torch.tpu.optimizers import AdamW, SingleTraceTrainer

from benchmarks import transformer_jax
from benchmarks.places import CPU, PLACES, STRICT, Place
from benchmarks.timing import interleave, print_table
from benchmarks.transformer_torch import ADAMW, LAYERS, LENGTH, VOCABULARY, WIDTH, Transformer

BATCH = 4
CHECKED_STEPS = 3
# Wide enough for a TPU's default precision, which multiplies in bfloat16.
LOSS_TOLERANCE = {"host": 1e-3, "tpu": 2e-2}
JAX = "JAX jit"
COMPILED, SINGLE_TRACE = "Systolic compiled", "Systolic single trace"


def batch_on(device: str, text: torch.Tensor) -> list[torch.Tensor]:
    return [part.contiguous().to(device) for part in (text[:, :-1], text[:, 1:])]


def torch_contender(
    place: Place, initial: Transformer, text: torch.Tensor, compiles: bool = False
) -> Callable[[], float]:
    model = copy.deepcopy(initial).to(place.device)
    optimizer = torch.optim.AdamW(model.parameters(), **ADAMW)
    forward, update = (torch.compile(model), torch.compile(optimizer.step)) if compiles else (model, optimizer.step)
    tokens, targets = batch_on(place.device, text)

    def step() -> float:
        with place.running():
            loss = forward(tokens, targets)
            loss.backward()
            update()
            optimizer.zero_grad()
        return loss.item()

    return step


def single_trace_contender(initial: Transformer, text: torch.Tensor) -> Callable[[], float]:
    optimizer = AdamW(ADAMW["lr"], ADAMW["weight_decay"], *ADAMW["betas"], ADAMW["eps"], use_bfloat16_moments=False)
    trainer = SingleTraceTrainer(copy.deepcopy(initial).to("tpu"), optimizer, torch.compile)
    batch = batch_on("tpu", text)
    compiled = trainer.make_compiled_train_step(batch)

    def step() -> float:
        with PLACES[STRICT].running():
            loss = compiled(batch)
        return loss.item()

    return step


def jax_contender(initial: Transformer, text: torch.Tensor) -> Callable[[], float]:
    state = transformer_jax.initial_state(initial)
    tokens, targets = jnp.array(text[:, :-1].numpy()), jnp.array(text[:, 1:].numpy())

    def step() -> float:
        nonlocal state
        state, loss = jax.block_until_ready(transformer_jax.train_step(state, tokens, targets))
        return float(loss)

    return step


def check_losses(contenders: dict[str, Callable[[], float]]) -> None:
    """Later steps depend on the gradients and the optimizer, so this shows that all are doing the same work."""
    losses = {name: [step() for _ in range(CHECKED_STEPS)] for name, step in contenders.items()}
    tolerance = LOSS_TOLERANCE[torch.tpu.runtime()]
    for name, own in losses.items():
        if not all(math.isclose(*pair, rel_tol=tolerance) for pair in zip(own, losses[CPU], strict=True)):
            raise SystemExit(f"The losses disagree. {name}: {own}; {CPU}: {losses[CPU]}")
    print(f"  All agree on the first losses, to {tolerance:g}: {', '.join(f'{loss:.3f}' for loss in losses[CPU])}")


def run(rounds: int) -> None:
    print(f"train_step: {LAYERS} blocks of width {WIDTH}, {BATCH} x {LENGTH} tokens, f32, AdamW")
    torch.manual_seed(0)
    initial, text = Transformer(), torch.randint(VOCABULARY, (BATCH, LENGTH + 1))
    contenders = {name: torch_contender(place, initial, text) for name, place in PLACES.items()}
    contenders[COMPILED] = torch_contender(PLACES[STRICT], initial, text, compiles=True)
    contenders[SINGLE_TRACE] = single_trace_contender(initial, text)
    contenders[JAX] = jax_contender(initial, text)
    check_losses(contenders)
    print_table(interleave(contenders, rounds), "ms", [JAX, CPU])
