"""The throughput of `sglang serve` on the device, beside Transformers on the CPU.

Run it in the environment that `make integration-sglang` makes.
"""

import argparse
import functools
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version

import torch
from transformers import AutoModelForCausalLM

from benchmarks.serving import CLIENT_COUNTS, NEW_TOKENS, PROMPT_LENGTH, generate_as_batch
from benchmarks.timing import interleave, print_table
from tests.integrations.sglang.servers import serve
from tests.integrations.vllm.models import CHAT_MODEL

OURS, THEIRS = "SGLang on Systolic", "Transformers on the CPU"
# Without the prefix cache, since every round has the same prompts.
FLAGS = "--context-length=2048", "--max-running-requests=8", "--max-total-tokens=16384", "--disable-radix-cache"


def ask_at_once(server, prompts):
    with ThreadPoolExecutor(len(prompts)) as clients:
        return list(clients.map(lambda prompt: server.tokens([prompt], NEW_TOKENS)[0], prompts))


def compare(server, model, prompts, rounds):
    print(f"Clients at once: {len(prompts)}. Each sends {PROMPT_LENGTH} tokens and gets {NEW_TOKENS}")
    contenders = {
        OURS: functools.partial(ask_at_once, server, prompts),
        THEIRS: functools.partial(generate_as_batch, model, prompts),
    }
    alike = sum(ours == theirs for ours, theirs in zip(contenders[OURS](), contenders[THEIRS](), strict=True))
    seconds = interleave(contenders, rounds, 0)
    print_table(seconds, "s", [THEIRS])
    for name, times in seconds.items():
        print(f"  {name}: {len(prompts) * NEW_TOKENS / statistics.median(times):.1f} new tokens a second")
    print(f"  {alike} of {len(prompts)} answers are equal")


def main():
    parser = argparse.ArgumentParser("python -m tests.integrations.sglang.throughput", description=__doc__)
    parser.add_argument("--model", default=CHAT_MODEL)
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    print(f"{arguments.model} in {arguments.dtype}, greedy; SGLang {version('sglang')}; {torch.tpu.runtime()} runtime")
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=arguments.dtype)
    vocabulary, generator, start = range(model.config.vocab_size), random.Random(0), time.perf_counter()
    with serve(
        arguments.model, f"--dtype={arguments.dtype}", *FLAGS, variables={"SGLANG_DISABLED_MODEL_ARCHS": ""}
    ) as server:
        print(f"It started in {time.perf_counter() - start:.0f} s. Times are medians, with the quartiles")
        for count in CLIENT_COUNTS:
            compare(
                server, model, [generator.sample(vocabulary, PROMPT_LENGTH) for _ in range(count)], arguments.rounds
            )


if __name__ == "__main__":
    main()
