"""The lines that use autograd and optimizers."""

import functools

import torch

from tests.fuzz import values
from tests.fuzz.choices import GRAIN
from tests.fuzz.run import require
from tests.fuzz.state import State

OPTIMIZERS = [
    functools.partial(torch.optim.SGD, lr=0.5),
    functools.partial(torch.optim.SGD, lr=0.25, momentum=0.5, weight_decay=0.5),
    # A large eps keeps the rounding of a gradient near zero from growing into a whole step.
    functools.partial(torch.optim.AdamW, lr=0.5, eps=0.5),
    functools.partial(torch.optim.Adagrad, lr=0.5, eps=0.5),
]


def trained(state):
    return state.parameters + state.gradients() + state.optimizer_state()


def prepare(run, tensors_of):
    """Training does not magnify rounding, so these tensors need not be read first, unless another dtype wrote them."""
    for place, x in enumerate(tensors_of(run.cpu)):
        if run.storages.was_computed_as_another_dtype(x):
            require(run.postponed is None)
            run.storages.compare(x, tensors_of(run.tpu)[place])
        require(values.is_moderate(x))


def note_rounded(run, tensors):
    scale = 1 + values.largest(tensors)
    for x in tensors:
        run.storages.note_computed(x, scale, is_whole=True)


def predict(run, _, choices):
    """Gives a result that depends on several parameters, as a model's does."""
    places = [place for place, x in enumerate(run.cpu.parameters) if x.shape == run.shape][:3]
    require(places)
    prepare(run, trained)
    batch = values.whole_numbers(run.shape, torch.float32, choices.below(GRAIN))

    def forward(state):
        x = state.copy_of(batch)
        for count, place in enumerate(places):
            x = x + state.parameters[place] if count % 2 else x * state.parameters[place]
        return x

    note_rounded(run, run.on_both(forward, keeps_results=True) or ())


def differentiate(run, line, choices):
    place = run.recent(choices, lambda x: x.requires_grad)
    is_summed, retains_graph, creates_graph = choices.one_in(2), choices.one_in(2), choices.one_in(4)
    prepare(run, trained)

    def run_backward(state):
        # The gradient of a sum is one number, expanded.
        x = state.tensors[place].sum() if is_summed else state.tensors[place]
        weights = None if is_summed else state.copy_of((values.counting(x) % 3 + 1).to(x.dtype))
        if line.name == "backward":
            return x.backward(weights, retain_graph=retains_graph)
        gradients = torch.autograd.grad(x, state.parameters, weights, True, creates_graph, allow_unused=True)
        return tuple(each for each in gradients if each is not None)

    earlier = {x.untyped_storage()._cdata for x in run.tpu.everything()}
    results = run.on_both(run_backward, keeps_results=True, compares_metadata=False)
    if run.postponed is None:
        # Autograd sums in place into a gradient that is no view; see `regions.without_hidden_bases`.
        for expected, actual in zip(run.cpu.everything(), run.tpu.everything(), strict=False):
            if run.counts["compiled"] and actual.untyped_storage()._cdata not in earlier:
                torch._C._autograd._unsafe_set_version_counter([actual], [expected._version])
        run.compare_metadata()
    note_rounded(run, [*run.cpu.gradients(), *(results or ())])
    run.counts["gradients"] += results is not None


def add_hook(run, _, choices):
    place, kind = run.recent(choices, lambda x: x.requires_grad), choices.choice(["scale", "keep", "clip", "retain"])

    def register(state):
        x, calls, kept = state.tensors[place], state.hook_calls, state.kept_by_hooks

        def hook(argument):
            calls.append((place, kind))
            if kind == "keep" and argument is not None:
                kept.append(argument)
            elif kind == "clip" and argument.grad is not None:
                argument.grad.clamp_(-4, 4)
            return argument * 2 if kind == "scale" and argument is not None else None

        # PyTorch crashes if a view's grad_fn is made anew within register_hook.
        _ = x.grad_fn
        if kind == "retain":
            x.retain_grad()
        else:
            (x.register_post_accumulate_grad_hook if kind == "clip" else x.register_hook)(hook)

    run.on_both(register)


def take_gradient(run, _, choices):
    """Lets later steps use a gradient, and write to it."""
    require(run.cpu.gradients())
    place = choices.below(len(run.cpu.gradients()))
    run.on_both(lambda state: state.gradients()[place], keeps_results=True)


def zero_grad(run, _, choices):
    require(run.cpu.parameters)
    prepare(run, State.gradients)
    sets_to_none = choices.one_in(2)
    run.on_both(lambda state: torch.optim.SGD(state.parameters).zero_grad(sets_to_none))


def clip_gradients(run, _, choices):
    prepare(run, trained)
    clip = choices.choice([torch.nn.utils.clip_grad_norm_, torch.nn.utils.clip_grad_value_])
    require(any(each.grad is not None for each in run.cpu.parameters))
    run.on_both(lambda state: clip(state.parameters, 2, foreach=True))
    note_rounded(run, run.cpu.gradients())


def optimize(run, _, choices):
    require(any(each.grad is not None for each in run.cpu.parameters))
    # After `transpose_` the CPU's fused optimizers ignore that the shapes differ.
    require(all(each.grad is None or each.grad.shape == each.shape for each in run.cpu.parameters))
    prepare(run, trained)
    make_optimizer = choices.choice(OPTIMIZERS)
    options = choices.choice([{"foreach": True}, {"foreach": True}, {"foreach": False}, {"fused": True}])

    def step(state):
        state.optimizer = state.optimizer or make_optimizer(state.parameters, **options)
        state.optimizer.step()

    run.on_both(step)
    note_rounded(run, trained(run.cpu))
    run.counts["updates"] += 1


LINES = {
    "predict": predict,
    "backward": differentiate,
    "grad": differentiate,
    "hook": add_hook,
    "take_gradient": take_gradient,
    "zero_grad": zero_grad,
    "clip_gradients": clip_gradients,
    "optimize": optimize,
}
