"""Every entry: PyTorch's op and foreach databases, our extra samples, and then its modules and optimizers."""

import fnmatch
import functools

import torch

from tests.opinfo import extra, layers
from tests.opinfo.entry import Entry, OnCpu, Sample

# Arguments that PyTorch wants on the CPU for every device, by position or keyword.
CPU_ARGUMENTS = {"tensor_split": 1, "_foreach_addcmul": "scalars", "_foreach_addcdiv": "scalars"}
# The suites of PyTorch's that compare an op's values with a reference. The others loosen tolerances for a compiler.
VALUE_SUITES = {None, "TestCommon", "TestUnaryUfuncs", "TestBinaryUfuncs", "TestReductions", "TestForeach"}
# PyTorch's default is 20 and 23, to fill CUDA's kernels. Here each tensor is lowered by itself.
FOREACH_LENGTH = 4


@functools.cache
def all_entries():
    ops = op_entries()
    with torch.backends.__allow_nonbracketed_mutation():
        return [*ops, *layers.entries()]


@functools.cache
def op_entries():
    # The import forbids assigning to the flags of torch.backends; leaving this scope lifts that again.
    with torch.backends.__allow_nonbracketed_mutation():
        from torch.testing._internal import common_methods_invocations as databases

    # The original restores the generator, whose movement is how a random sample is recognized.
    databases.wrapper_set_seed = lambda function, *args, **kwargs: function(*args, **kwargs)

    kinds = ["unary", "binary", "pointwise", "reduce", "other"]
    foreach_db = [info for kind in kinds for info in getattr(databases, f"foreach_{kind}_op_db")]
    return [
        *(_entry(info, takes_out=info.supports_out) for info in databases.op_db),
        *(_entry(info, takes_out=False, num_input_tensors=[FOREACH_LENGTH]) for info in foreach_db),
        *extra.entries(),
    ]


def matching(pattern):
    """A name also selects its variants, and needs no namespace: `gelu` finds `nn.functional.gelu`."""
    globs = [pattern, f"{pattern}.*", f"*.{pattern}", f"*.{pattern}.*"]
    return [entry for entry in all_entries() if any(fnmatch.fnmatchcase(entry.name, glob) for glob in globs)]


def _entry(info, takes_out, **sample_options):
    def make_samples(dtype, requires_grad):
        for sample in info.sample_inputs_func(info, "cpu", dtype, requires_grad, **sample_options):
            yield _sample(info, sample)

    def make_errors():
        for error in info.error_inputs_func(info, "cpu") if info.error_inputs_func else ():
            yield _sample(info, error.sample_input)

    gradient_dtypes = info.supported_backward_dtypes("cpu") if info.supports_autograd else ()
    return Entry(
        name=info.full_name,
        function=info.op,
        make_samples=make_samples,
        dtypes=info.supported_dtypes("cpu"),
        gradient_dtypes={dtype for dtype in gradient_dtypes if dtype.is_floating_point or dtype.is_complex},
        in_place=info.inplace_variant,
        takes_out=takes_out,
        make_errors=make_errors,
        leaves_unwritten="empty" in info.name,
        tolerances=_tolerances(info),
    )


def _sample(info, sample):
    def keep(key, value):
        return OnCpu(value) if key == CPU_ARGUMENTS.get(info.name) else value

    args = tuple(keep(position, value) for position, value in enumerate((sample.input, *sample.args)))
    kwargs = {name: keep(name, value) for name, value in sample.kwargs.items() if name != "disable_fastpath"}
    if info.is_factory_function:
        kwargs.setdefault("device", "cpu")
    return Sample(args, kwargs, sample.output_process_fn_grad)


def _tolerances(info):
    """What the entry itself allows beyond the default, on the CPU or on CUDA."""
    loosest = {}
    for decorator in info.decorators:
        if getattr(decorator, "cls_name", None) not in VALUE_SUITES:
            continue
        devices = getattr(decorator, "device_type", None) or "cpu"
        if not {"cpu", "cuda"} & ({devices} if isinstance(devices, str) else set(devices)):
            continue
        if not getattr(decorator, "active_if", True):
            continue
        for override in getattr(decorator, "decorators", [decorator]):
            if type(override).__name__ not in {"toleranceOverride", "precisionOverride"}:
                continue
            for dtype, given in override.d.items():
                pair = (given.rtol, given.atol) if isinstance(given, tuple) else (0, given)
                loosest[dtype] = tuple(map(max, pair, loosest.get(dtype, pair)))
    return loosest
