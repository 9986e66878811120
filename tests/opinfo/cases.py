"""A case is one sample, called in one way."""

import dataclasses
import random

import torch
from torch.utils._pytree import tree_map_only

from tests.opinfo.entry import Entry, Sample, dtype_name

VARIANTS = ("plain", "strided", "grad", "grad-strided", "out", "in-place")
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
        return self.entry.in_place if self.variant == "in-place" else self.entry.function

    @property
    def differentiates(self):
        return self.variant.startswith("grad")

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


def make_cases(entry, dtype, *, variants=VARIANTS, max_samples=None, only_sample=None, seed=0):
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
                if varied := _vary(entry, sample, variant, index):
                    yield Case(entry, dtype, variant, index, varied)


def _vary(entry, sample, variant, index):
    """The sample as that variant passes it, or None where the variant has nothing to add."""
    if variant.endswith("strided"):
        if not any(map(_can_be_strided, sample.tensors())):
            return None
        return sample.map_tensors(lambda tensor: _strided(tensor, transposed=index % 2 == 1))
    if variant == "out":
        return _with_out(entry, sample, index) if entry.takes_out else None
    if variant == "in-place":
        return sample if entry.in_place and isinstance(sample.args[0], torch.Tensor | list) else None
    return sample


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


def _with_out(entry, sample, index):
    """The samples take turns with an `out` of the right shape, an empty one, and a strided one."""

    def destination(result):
        fitting = _junk(result.shape, result.dtype)
        # Never transposed, which crashes the CPU's lu_unpack.
        return [fitting, result.new_empty(0), _strided(fitting, transposed=False)][index % 3]

    copy = sample.map_tensors(torch.clone)
    try:
        out = tree_map_only(torch.Tensor, destination, entry.function(*copy.args, **copy.kwargs))
    except Exception:
        return None
    return dataclasses.replace(sample, kwargs={**sample.kwargs, "out": tuple(out) if isinstance(out, tuple) else out})
