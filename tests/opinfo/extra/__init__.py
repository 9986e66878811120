"""Samples for what OpInfo does not reach, in one module for each op family. Every module here is found by itself."""

import importlib
import pkgutil

import torch

from tests.opinfo.entry import Entry

FLOATS = (torch.float32, torch.bfloat16)
ALL_KINDS = (*FLOATS, torch.int64, torch.bool, torch.complex64)


def samples_for(function, *, dtypes=FLOATS, differentiable=False, **entry_fields):
    """Turns a generator of `call(...)` into the entry `extra.<its name>`.

    The generator gets `make(*shape, **options)`: torch.testing.make_tensor, in the dtype under test by default.
    """

    def decorate(generate):
        def make_samples(dtype, requires_grad):
            def make(*shape, dtype=dtype, **options):
                options.setdefault("requires_grad", requires_grad and _is_inexact(dtype))
                return torch.testing.make_tensor(shape, dtype=dtype, device="cpu", **options)

            return generate(make)

        gradient_dtypes = list(filter(_is_inexact, dtypes)) if differentiable else ()
        return Entry(f"extra.{generate.__name__}", function, make_samples, dtypes, gradient_dtypes, **entry_fields)

    return decorate


def _is_inexact(dtype):
    return dtype.is_floating_point or dtype.is_complex


def entries():
    modules = [importlib.import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__)]
    return [value for module in modules for value in vars(module).values() if isinstance(value, Entry)]
