"""Captum's layer integrated gradients on a small language model: the first call, and later ones."""

import collections
import json
import statistics
import sys
import tempfile
from typing import Any

import torch

from benchmarks.places import COMPILED, CPU, PLACES, STRICT, measure_in_new_process
from benchmarks.timing import WARM_UP_ROUNDS, print_table, seconds_for, turns

MODEL = "distilbert/distilgpt2"
PROMPT = "The keeper climbed the ninety steps and lit the"
STEPS = 16


def measure_here(name: str) -> dict[str, Any]:
    """Loading and moving the model is not timed."""
    from captum.attr import LayerIntegratedGradients
    from transformers import AutoModelForCausalLM, AutoTokenizer

    place = PLACES[STRICT if name == COMPILED else name]
    model = AutoModelForCausalLM.from_pretrained(MODEL).to(place.device).requires_grad_(False)
    tokens = AutoTokenizer.from_pretrained(MODEL)(PROMPT + " lamp", return_tensors="pt").input_ids.to(place.device)

    def after_embedding(embedded: torch.Tensor) -> torch.Tensor:
        return model(inputs_embeds=embedded, use_cache=False, logits_to_keep=1).logits[:, -1].log_softmax(-1)

    # Captum hooks the embedding anew at each call, so that stays outside the graph.
    rest = torch.compile(after_embedding, fullgraph=True) if name == COMPILED else after_embedding
    embedding, target = model.get_input_embeddings(), int(tokens[0, -1])
    method = LayerIntegratedGradients(lambda ids: rest(embedding(ids)), embedding)
    results = []

    def attribute() -> None:
        with place.running():
            results.append(method.attribute(tokens[:, :-1], target=target, n_steps=STEPS).sum(-1).flatten().tolist())

    first, *later = (seconds_for(attribute) for _ in range(1 + 2 * WARM_UP_ROUNDS))
    return {"first": first, "steady": statistics.median(later[WARM_UP_ROUNDS:]), "result": results[-1]}


def run(rounds: int) -> None:
    print(f"attribution: {MODEL}, {STEPS} steps at the embedding, each first call in a new process with a cold cache")
    runs = collections.defaultdict(list)
    for name in turns([*PLACES, COMPILED], rounds):
        with tempfile.TemporaryDirectory(prefix="systolic-bench-") as cache:
            runs[name].append(measure_in_new_process(__name__, name, cache))
    for name, measured in runs.items():
        if not torch.allclose(torch.tensor(measured[0]["result"]), torch.tensor(runs[CPU][0]["result"]), atol=1e-2):
            print(f"  {name} gave other attributions than the CPU.")
    for figure, title in (("first", "First call"), ("steady", "Later calls")):
        print(f"  {title}")
        print_table({name: [each[figure] for each in measured] for name, measured in runs.items()}, "s", [CPU])


if __name__ == "__main__":
    print(json.dumps(measure_here(sys.argv[1])))
