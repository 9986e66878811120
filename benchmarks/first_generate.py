"""How long a new process waits for its first generate(), with a cold and a warm disk cache, and for later ones."""

import collections
import json
import statistics
import sys
import tempfile
from typing import Any

import torch

from benchmarks.generate import MODEL
from benchmarks.places import CPU, FUSED, PLACES, STRICT, measure_in_new_process
from benchmarks.timing import WARM_UP_ROUNDS, print_table, ratio, seconds_for, turns

PROMPT = "The keeper climbed the ninety steps and"
NEW_TOKENS = 16
STEADY_CALLS = 3


def measure_here(name: str) -> dict[str, Any]:
    """Loading and moving the model is not timed."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    place = PLACES[name]
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    with place.running():
        model = AutoModelForCausalLM.from_pretrained(MODEL).to(place.device)
        prompt = tokenizer(PROMPT, return_tensors="pt").to(place.device)
    outputs = []

    def generate() -> None:
        options = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "pad_token_id": tokenizer.eos_token_id}
        with place.running():
            outputs.append(model.generate(**prompt, **options).tolist())

    first = seconds_for(generate)
    compiles = torch.tpu.stats()["compiles"] if place.mode else 0
    later = [seconds_for(generate) for _ in range(WARM_UP_ROUNDS + STEADY_CALLS)]
    steady = statistics.median(later[WARM_UP_ROUNDS:])
    return {"first": first, "steady": steady, "compiles": compiles, "outputs": outputs}


def run(rounds: int) -> None:
    print(f"first_generate: {MODEL}, {NEW_TOKENS} greedy tokens, each first call in a new process (this takes minutes)")
    runs = collections.defaultdict(list)
    for name in turns(list(PLACES), rounds):
        with tempfile.TemporaryDirectory(prefix="systolic-bench-") as cache:
            cold = measure_in_new_process(__name__, name, cache)
            runs[name, "cold"].append(cold)
            runs[name, "warm"].append(cold if name == CPU else measure_in_new_process(__name__, name, cache))

    for (name, _), measured in runs.items():
        if any(each["outputs"] != runs[CPU, "cold"][0]["outputs"] for each in measured):
            print(f"  {name} generated other tokens than the CPU.")

    def figures(cache: str, figure: str) -> dict[str, list[float]]:
        return {name: [each[figure] for each in runs[name, cache]] for name in PLACES}

    for cache in ["cold", "warm"]:
        first, compiles = figures(cache, "first"), figures(cache, "compiles")
        print(f"  First call, {cache} disk cache")
        print_table(first, "s", [CPU])
        print(f"  DeferAndFuse against Strict: {ratio(first[FUSED], first[STRICT])}")
        print(f"  Programs compiled: Strict {max(compiles[STRICT])}, DeferAndFuse {max(compiles[FUSED])}\n")
    print("  Later calls")
    print_table(figures("warm", "steady"), "s", [CPU])


if __name__ == "__main__":
    print(json.dumps(measure_here(sys.argv[1])))
