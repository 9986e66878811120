"""The pace of stock generate(), on a prompt that recurs and on prompts of lengths not seen before."""

import contextlib
import functools
import itertools
import statistics
from collections.abc import Callable

import torch

from benchmarks import peers
from benchmarks.places import CPU, FUSED, PLACES, Place
from benchmarks.timing import interleave, print_table

MODEL = "distilbert/distilgpt2"
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODELS_AND_DTYPES = [(MODEL, "float32"), (CHAT_MODEL, "bfloat16"), (CHAT_MODEL, "float32")]
PROMPT_LENGTH, NEW_TOKENS = 8, 32
# Each is long enough that none of its steps has had its length before. The peers take seconds for each step.
FIRST_UNSEEN_LENGTH, UNSEEN_NEW_TOKENS, UNSEEN_ROUNDS = PROMPT_LENGTH + NEW_TOKENS + 1, 4, 3


def generator(place: Place, name: str = MODEL, dtype: str = "float32") -> Callable[..., list[int]]:
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(place.device)

    def generate(length: int = PROMPT_LENGTH, count: int = 2) -> list[int]:
        with place.in_mode():
            prompt = torch.arange(1000, 1000 + length)[None].to(place.device)
            options = {"min_new_tokens": count, "max_new_tokens": count, "do_sample": False, "pad_token_id": 0}
            # Transformers would compute these with cumsum, which TorchTPU cannot compile for the CPU plugin.
            options["position_ids"] = prompt - 1000
            return model.generate(prompt, attention_mask=torch.ones_like(prompt), **options)[0].tolist()

    return generate


def report(title: str, seconds: dict[str, list[float]], count: int, baselines: list[str]) -> None:
    print(f"  {title}")
    print_table({name: [time / count for time in times] for name, times in seconds.items()}, "ms", baselines)
    print(
        "  Tokens a second:",
        ", ".join(f"{name} {count / statistics.median(each):.1f}" for name, each in seconds.items()),
    )


def on_unseen_lengths(generate: Callable[..., list[int]]) -> Callable[[], object]:
    lengths = itertools.count(FIRST_UNSEEN_LENGTH, UNSEEN_NEW_TOKENS + 1)
    return lambda: generate(next(lengths), UNSEEN_NEW_TOKENS)


def measure(model: str, dtype: str, rounds: int) -> None:
    print(f"generate: {model} in {dtype}, greedy, each contender in its own process. Times are for each token")
    with contextlib.ExitStack() as stack:
        names = [*PLACES, *(name for name in peers.installed() if name != peers.TORCH_TPU_STRICT)]
        started = peers.start(stack, names, generator, model, dtype)
        for name, (_, tokens) in started.items():
            if tokens != started[CPU][1]:
                print(f"  {name} generated other tokens than the CPU.")
        # PyTorch/XLA aborts before it has compiled this many lengths.
        same = interleave(
            {name: functools.partial(started[name][0], PROMPT_LENGTH, NEW_TOKENS) for name in PLACES}, rounds
        )
        report(f"The same prompt, {NEW_TOKENS} tokens", same, NEW_TOKENS, [CPU])
        unseen = interleave({name: on_unseen_lengths(each) for name, (each, _) in started.items()}, UNSEEN_ROUNDS, 1)
        report(f"Lengths not seen before, {UNSEEN_NEW_TOKENS} tokens", unseen, UNSEEN_NEW_TOKENS, [CPU, FUSED])


def run(rounds: int) -> None:
    for model, dtype in MODELS_AND_DTYPES:
        measure(model, dtype, rounds)
