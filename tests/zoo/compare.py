"""A model's outputs and gradients, and what it takes for two sets of them to match."""

import copy
from collections.abc import Mapping

import torch

# Of a tensor's largest element.
TOLERANCE = 1e-3
# Gradients that are zero but for rounding, such as that of a key's bias, are judged against the largest of all.
NOISE_FLOOR = 1e-3


def named_tensors(value, name="output"):
    if isinstance(value, torch.Tensor):
        return {name: value}
    items = value.items() if isinstance(value, Mapping) else enumerate(value) if isinstance(value, list | tuple) else ()
    return {path: tensor for key, item in items for path, tensor in named_tensors(item, f"{name}.{key}").items()}


def float_tensors(value):
    return {name: tensor for name, tensor in named_tensors(value).items() if tensor.is_floating_point()}


def moved(model, inputs, device, dtype=None):
    def move(value):
        if not isinstance(value, torch.Tensor):
            return value
        return value.to(device, dtype if value.is_floating_point() else None, copy=True)

    return copy.deepcopy(model).to(device, dtype), {name: move(value) for name, value in inputs.items()}


def outputs_and_gradients(model, inputs, wrap=lambda model: model):
    """On the CPU. The gradients are for seeded cotangents, and are left out if the model has none."""
    torch.manual_seed(0)
    outputs = named_tensors(wrap(model)(**inputs))
    results = {name: tensor.detach().cpu() for name, tensor in outputs.items()}
    generator = torch.Generator().manual_seed(0)
    needy = [tensor for tensor in outputs.values() if tensor.requires_grad]
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    if needy and trained:
        cotangents = [torch.randn(each.shape, generator=generator).to(each.device, each.dtype) for each in needy]
        gradients = torch.autograd.grad(needy, list(trained.values()), cotangents, allow_unused=True)
        for name, gradient in zip(trained, gradients, strict=True):
            if gradient is not None:
                results[f"gradient.{name}"] = gradient.cpu()
    return results


def errors(actual, expected):
    """Each tensor's largest error, as a multiple of the tolerance."""
    sizes = {name: _largest(tensor) for name, tensor in expected.items()}
    floor = NOISE_FLOOR * max((size for name, size in sizes.items() if name.startswith("gradient")), default=0)
    found = {}
    for name in dict.fromkeys([*expected, *actual]):
        is_gradient = name.startswith("gradient")
        # A compiled graph gives zeros for the gradient of a weight that eager mode finds unused.
        absent = torch.zeros_like(expected.get(name, actual.get(name))) if is_gradient else None
        ours, theirs = actual.get(name, absent), expected.get(name, absent)
        if ours is None or theirs is None or ours.shape != theirs.shape:
            found[name] = float("inf")
        elif not theirs.is_floating_point():
            found[name] = 0 if torch.equal(ours, theirs) else float("inf")
        else:
            is_same = (ours == theirs) | (ours.isnan() & theirs.isnan()) | (_is_mask(ours) & _is_mask(theirs))
            difference = (ours.double() - theirs.double()).abs().masked_fill(is_same, 0).nan_to_num(float("inf"))
            allowed = TOLERANCE * max(sizes.get(name, 0), floor if is_gradient else 0, 1e-30)
            found[name] = difference.max().item() / allowed if difference.numel() else 0
    return found


def _is_mask(tensor):
    return tensor < -1e30


def _largest(tensor):
    usable = tensor[tensor.isfinite() & ~_is_mask(tensor)] if tensor.is_floating_point() else tensor[None][:0]
    return usable.abs().max().item() if usable.numel() else 0


def mismatch(actual, expected, in_double):
    """A line that says how they differ, or None.

    Where float32 itself is too coarse for a model, a tensor may be up to four times as far from the result in float64,
    which `in_double` computes, as the CPU's is.
    """
    wrong = {name: error for name, error in errors(actual, expected).items() if error > 1}
    if wrong and (exact := in_double()):
        ours, theirs = errors(actual, exact), errors(expected, exact)
        wrong = {
            name: error for name, error in wrong.items() if not ours[name] <= max(1, 4 * theirs.get(name, 0)) < 1e3
        }
    if not wrong:
        return None
    first = next(iter(wrong))
    return f"{len(wrong)} of {len(expected)} tensors differ; {first} by {wrong[first]:.3g} times the tolerance"
