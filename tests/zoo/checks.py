"""The comparisons. Each takes a type of model, and returns a mismatch or None, and notes."""

import contextlib
import inspect

import torch

from tests.zoo import inputs
from tests.zoo.build import UnbuildableError, build
from tests.zoo.choices import DrawsOnTheCpu, SharedTies
from tests.zoo.compare import mismatch, moved, outputs_and_gradients

LENGTHS = (5, 9, 11, 14)
NEW_TOKENS = 3


def _reference(run, model, given):
    """The CPU's results, and whether they took random numbers."""
    try:
        expected = run(*moved(model, given, "cpu"))
    except Exception as error:
        raise UnbuildableError(f"{type(error).__name__}: {str(error).partition(chr(10))[0][:160]}") from None
    return expected, not torch.equal(torch.get_rng_state(), torch.Generator().manual_seed(0).get_state())


def _in_double(run, model, given):
    def compute():
        with contextlib.suppress(Exception):
            return run(*moved(model, given, "cpu", torch.float64))
        return None

    return compute


def _coverage(model, expected):
    reached = sum(name.startswith("gradient") for name in expected) / max(len(list(model.parameters())), 1)
    return [] if reached >= 0.75 else [f"the inputs reach only {reached:.0%} of its weights"]


def _same_draws(is_random):
    return DrawsOnTheCpu() if is_random else contextlib.nullcontext()


def _verdict(actual, expected, run, model, given, *, is_random):
    """A mismatch gets a second look, in which the CPU breaks ties as the device does in eager mode."""
    if not (failure := mismatch(actual, expected, _in_double(run, model, given))):
        return None, []
    on_device = moved(model, given, "tpu")
    with SharedTies() as ties:
        with _same_draws(is_random):
            run(*on_device)
        if not ties.picks and not ties.signs:
            return failure, []
        expected = run(*moved(model, given, "cpu"))
    if mismatch(actual, expected, _in_double(run, model, given)):
        return failure, []
    return None, ["it matches once ties in topk, in max and at a ReLU's zero are broken alike"]


def _verdict_with_gradients(actual, expected, model, given, *, is_random):
    failure, notes = _verdict(actual, expected, outputs_and_gradients, model, given, is_random=is_random)
    return failure, notes + _coverage(model, expected)


def eager(kind):
    specimen = build(kind)
    model, given = specimen.model, specimen.inputs
    expected, is_random = _reference(outputs_and_gradients, model, given)
    on_device = moved(model, given, "tpu")
    with _same_draws(is_random):
        actual = outputs_and_gradients(*on_device)
    return _verdict_with_gradients(actual, expected, model, given, is_random=is_random)


def compiled(kind):
    specimen = build(kind)
    model, given = specimen.model, specimen.inputs
    expected, is_random = _reference(outputs_and_gradients, model, given)

    def run_compiled(device, **options):
        torch.compiler.reset()
        return outputs_and_gradients(
            *moved(model, given, device), lambda x: torch.compile(x, fullgraph=True, **options)
        )

    try:
        actual = run_compiled("tpu")
    except Exception:
        _reference(lambda *_: run_compiled("cpu", backend="aot_eager"), model, given)
        raise
    if is_random:
        shapes = [
            {name: each.shape for name, each in side.items() if "gradient" not in name} for side in (actual, expected)
        ]
        return None if shapes[0] == shapes[1] else "the shapes differ", ["it is random, so only shapes are compared"]
    return _verdict_with_gradients(actual, expected, model, given, is_random=is_random)


def lengths(kind):
    """Prompts of several lengths, and then the steps of `generate`, whose cache grows."""
    model = build(kind, causal=True).model
    prompts = {f"length {length}": inputs.tokens(model.config, length) for length in LENGTHS}
    can_generate = [model.can_generate() and "attention_mask" in inspect.signature(model.forward).parameters]

    @torch.no_grad()
    def run(model, prompts):
        torch.manual_seed(0)
        results = {name: model(input_ids=prompt).logits.cpu() for name, prompt in prompts.items()}
        prompt = next(iter(prompts.values()))
        try:
            results |= _generated(model, prompt) if can_generate[0] else {}
        except Exception:
            if not prompt.is_cpu:
                raise
            can_generate[0] = False
        return results

    expected, is_random = _reference(run, model, prompts)
    on_device = moved(model, prompts, "tpu")
    with _same_draws(is_random):
        actual = run(*on_device)
    failure, notes = _verdict(actual, expected, run, model, prompts, is_random=is_random)
    return failure, notes + ([] if can_generate[0] else ["without generate()"])


def _generated(model, prompt):
    output = model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        do_sample=False,
        max_new_tokens=NEW_TOKENS,
        pad_token_id=0,
        output_logits=True,
        return_dict_in_generate=True,
        disable_compile=True,
    )
    return {f"step {step}": logits.cpu() for step, logits in enumerate(output.logits)}


def target(kind):
    """libtpu compiles the forward and backward passes as DeferAndFuse cuts them; the sweep sets the variable."""
    before = torch.tpu.stats()
    with torch.tpu.set_eager_mode(torch.tpu.EagerMode.DEFER_AND_FUSE):
        verdict = eager(kind)
    after = torch.tpu.stats()
    assert after["checks"] + after["check_hits"] > before["checks"] + before["check_hits"], "nothing was checked"
    return verdict


CHECKS = {check.__name__: check for check in (eager, compiled, lengths, target)}
