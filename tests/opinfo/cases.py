"""A case is one sample, called in one way, which is its variant.

plain                    the sample as it is, with its strides, offsets and aliasing
strided                  each input transposed, or spread over every other element of a storage
grad, grad-strided       also the gradients, for seeded cotangents
out                      into a fitting, an empty or a strided `out`
in-place                 the in-place form; where the result does not fit, the CPU's type of exception
permuted, grad-permuted  some or all inputs with their dimensions in another order, such as channels last
out-view                 into a view within a larger storage, and one of another shape
out-cast, in-place-cast  into each of several dtypes, which must be refused where the CPU refuses
"""

import dataclasses
import random

import torch
from torch.utils._pytree import tree_map_only

from tests.opinfo.entry import Entry, Sample, dtype_name

USUAL_VARIANTS = ("plain", "strided", "grad", "grad-strided", "out", "in-place")
# Each of these makes several cases of a sample. They differ from the usual ones mostly in what --mode dry compares.
FURTHER_VARIANTS = ("permuted", "grad-permuted", "out-view", "out-cast", "in-place-cast")
VARIANTS = USUAL_VARIANTS + FURTHER_VARIANTS
CAST_DTYPES = (torch.bool, torch.uint8, torch.int32, torch.int64, torch.float32, torch.float64, torch.complex128)
# Stands for both the variant and the dtype of an error input, which comes with dtypes of its own.
ERRORS = "errors"


@dataclasses.dataclass(frozen=True, eq=False)
class Case:
    entry: Entry
    dtype: torch.dtype | None
    variant: str
    index: int
    sample: Sample
    padded: bool = False

    @property
    def function(self):
        return self.entry.in_place if self.variant.startswith("in-place") else self.entry.function

    @property
    def differentiates(self):
        return self.variant.startswith("grad")

    @property
    def has_out(self):
        return self.variant.startswith("out")

    @property
    def casts(self):
        return self.variant.endswith("cast")

    @property
    def dtype_name(self):
        return ERRORS if self.variant == ERRORS else dtype_name(self.dtype)

    def __str__(self):
        arguments = str(self.sample)
        if len(arguments) > 110:
            arguments = arguments[:107] + "..."
        return f"{self.variant}{' padded' if self.padded else ''} #{self.index} ({arguments})"


def choose_indices(count, limit, seed):
    """At most `limit` of range(count). A larger limit keeps those of a smaller one."""
    indices = list(range(count))
    random.Random(seed).shuffle(indices)
    return sorted(indices[:limit])


def make_cases(entry, dtype, *, variants=USUAL_VARIANTS, max_samples=None, only_sample=None, seed=0):
    """Yields the entry's cases for a dtype, or with `dtype=None` its error inputs."""

    def chosen(samples, limit):
        indices = choose_indices(len(samples), limit, seed) if only_sample is None else [only_sample]
        return [(index, samples[index]) for index in indices if index < len(samples)]

    if dtype is None:
        yield from (Case(entry, None, ERRORS, index, sample) for index, sample in chosen(entry.errors(seed), None))
        return
    # Samples made for gradients can be other ones: they keep away from the points that have none.
    for requires_grad, dtypes in [(False, entry.dtypes), (True, entry.gradient_dtypes)]:
        wanted = [variant for variant in variants if variant.startswith("grad") == requires_grad]
        if not wanted or dtype not in dtypes:
            continue
        for index, sample in chosen(entry.samples(dtype, requires_grad, seed), max_samples):
            for variant in wanted:
                for varied in _vary(entry, sample, variant, index):
                    yield Case(entry, dtype, variant, index, varied)


def _vary(entry, sample, variant, index):
    """The forms in which that variant passes the sample: none, where it has nothing to add."""
    if variant.endswith("strided"):
        if not any(map(_can_be_strided, sample.tensors())):
            return []
        return [sample.map_tensors(lambda tensor: _strided(tensor, transposed=index % 2 == 1))]
    if variant.endswith("permuted"):
        return _permutations(sample)
    if variant.startswith("out"):
        return _with_outs(entry, sample, _destinations(variant, index)) if entry.takes_out else []
    if variant.startswith("in-place"):
        if not entry.in_place or not isinstance(sample.args[0], torch.Tensor | list):
            return []
        return [sample] if variant == "in-place" else [_with_first_as(sample, dtype) for dtype in CAST_DTYPES]
    return [sample]


def _junk(shape, dtype):
    return torch.full(shape, torch.nan if dtype.is_floating_point or dtype.is_complex else 13).to(dtype)


def _can_be_strided(tensor):
    return tensor.numel() > 1 and tensor.is_contiguous()


def _strided(tensor, transposed):
    """The same values, transposed if so asked and possible, or else as every other element of a storage."""
    if not _can_be_strided(tensor):
        return tensor
    result = tensor.detach().transpose(0, -1).contiguous().transpose(0, -1)
    if not transposed or result.is_contiguous():
        result = _junk((*tensor.shape, 2), tensor.dtype)[..., 1].copy_(result)
    return result.requires_grad_(tensor.requires_grad)


def _in_order(tensor, order):
    """The same values, dense with the dimensions in the order that the function gives for their list."""
    if not _can_be_strided(tensor):
        return tensor
    result = torch.empty_permuted(tensor.shape, order(list(range(tensor.dim()))), dtype=tensor.dtype)
    return result.copy_(tensor.detach()).requires_grad_(tensor.requires_grad)


def _reversed(dims):
    return dims[::-1]


def _channels_last(dims):
    return dims[:1] + dims[2:] + dims[1:2]


def _heads_within_positions(dims):
    return dims[:1] + dims[1:3][::-1] + dims[3:]


def _permutations(sample):
    """In each order: all the tensors, the first alone, and all but the first."""
    tensors = sample.tensors()

    def permuted(order, chosen):
        ids = set(map(id, chosen))
        return sample.map_tensors(lambda tensor: _in_order(tensor, order) if id(tensor) in ids else tensor)

    orders = (_reversed, _channels_last, _heads_within_positions)
    forms = [permuted(order, chosen) for order in orders for chosen in (tensors, tensors[:1], tensors[1:])]
    distinct = {tuple(tensor.stride() for tensor in form.tensors()): form for form in [sample, *forms]}
    return list(distinct.values())[1:]


def _with_first_as(sample, dtype):
    first = tree_map_only(torch.Tensor, lambda tensor: tensor.to(dtype), sample.args[0])
    return dataclasses.replace(sample, args=(first, *sample.args[1:]))


def _fitting(result):
    return _junk(result.shape, result.dtype)


def _transposed_within_more(result):
    return _junk((3, *result.shape[::-1]), result.dtype)[1].permute(_reversed(list(range(result.dim()))))


def _in_another_shape(result):
    return _junk((result.numel(), 1, 3), result.dtype)[..., 1] if result.numel() else _fitting(result)


def _destinations(variant, index):
    """Functions from a result to an `out` for it."""
    if variant == "out-view":
        return [_transposed_within_more, _in_another_shape]
    if variant == "out-cast":
        return [lambda result, dtype=dtype: _junk(result.shape, dtype) for dtype in CAST_DTYPES]
    in_turn = [_fitting, lambda result: result.new_empty(0), lambda result: _strided(_fitting(result), False)]
    return [in_turn[index % 3]]


def _with_outs(entry, sample, destinations):
    copy = sample.map_tensors(torch.clone)
    try:
        results = entry.function(*copy.args, **copy.kwargs)
        outs = [tree_map_only(torch.Tensor, destination, results) for destination in destinations]
    except Exception:
        return []
    outs = [tuple(out) if isinstance(out, tuple) else out for out in outs]
    return [dataclasses.replace(sample, kwargs={**sample.kwargs, "out": out}) for out in outs]
