"""The one table of known gaps and looser comparisons."""

import dataclasses
import fnmatch
from collections.abc import Callable

import torch

MAX_FACTOR = 10


@dataclasses.dataclass(frozen=True)
class Row:
    entries: str  # whole names or globs, separated by spaces
    reason: str
    _: dataclasses.KW_ONLY
    dtypes: str = "*"  # likewise, such as "bf16 f16"; error inputs are "errors"
    variants: str = "*"  # likewise, such as "grad*"
    when: Callable = lambda case: True

    def covers(self, entry_name, dtype_name):
        return _matches(entry_name, self.entries) and _matches(dtype_name, self.dtypes)

    def applies_to(self, case):
        return (
            self.covers(case.entry.name, case.dtype_name) and _matches(case.variant, self.variants) and self.when(case)
        )


@dataclasses.dataclass(frozen=True)
class Gap(Row):
    """These cases fail. The slice leaves them out; the sweep still counts them as failures."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Looser(Row):
    """Multiplies the entry's own tolerance."""

    factor: float

    def __post_init__(self):
        if not 1 < self.factor <= MAX_FACTOR:
            raise ValueError(f"{self.entries}: the factor must be above 1 and at most {MAX_FACTOR}; beyond is a Gap")


@dataclasses.dataclass(frozen=True, kw_only=True)
class NotUnique(Row):
    """Several results are right. `invariants` maps the results, on the CPU, to a list of what all of them share."""

    invariants: Callable
    # Sorts results whose order is arbitrary. It runs on each device, and before the gradients are taken.
    in_order: Callable = lambda result: result
    # The last result indexes the first argument, a vector, and stands for the elements that it picks.
    picks_elements: bool = False
    # Equal elements of the first argument are interchangeable, so only the sum of their gradients is compared.
    has_ties: bool = False


@dataclasses.dataclass(frozen=True)
class OtherStrides(Row):
    """The strides differ from the CPU's. All else is compared."""


@dataclasses.dataclass(frozen=True)
class Wider(Row):
    """A result is in float32, where the CPU rounds it to a narrower type. It is compared after that rounding."""


@dataclasses.dataclass(frozen=True)
class FaultyCpuOut(Row):
    """The CPU's own `out=` form is wrong, so the reference is its plain result, copied into `out`."""


def _eigh_invariants(values, vectors):
    return [values, vectors.abs()]


def _svd_invariants(u, s, vh):
    count = s.shape[-1]
    return [(u[..., :count] * s[..., None, :]) @ vh[..., :count, :], s, u.mH @ u, vh @ vh.mH]


def _sort_eigenvalues(values):
    return values.gather(-1, _eigenvalue_order(values))


def _eigenvalue_order(values):
    # Along a direction in which conjugates do not tie.
    return (values.real + 0.37 * values.imag).argsort()


def _sort_eigenpairs(result):
    values, vectors = result
    return _sort_eigenvalues(values), vectors.gather(-1, _eigenvalue_order(values)[..., None, :].expand_as(vectors))


TABLE = [
    Looser("__rpow__ _foreach_pow pow", "a complex power magnifies the rounding of its angle", dtypes="c64", factor=10),
    Looser("_foreach_mm", "long sums that cancel, in another order than the CPU's", dtypes="c64", factor=4),
    Gap(
        "extra.embedding_bag_dense_backward",
        "the CPU's result changes when its index arguments are strided",
        variants="*strided",
    ),
    Wider(
        "native_layer_norm", "the statistics stay in float32, as on CUDA, for the gradient's sake", dtypes="bf16 f16"
    ),
    Looser("stft", "the window's gradient is a long sum that cancels", dtypes="f32", variants="grad*", factor=5),
    Looser("cov nn.functional.conv2d", "the gradient is a sum that cancels", dtypes="c64", variants="grad*", factor=5),
    Looser(
        "cov",
        "terms cancel to a gradient of 0, and we are nearer to it",
        dtypes="f32 bf16",
        variants="grad*",
        factor=10,
    ),
    Looser(
        "_native_batch_norm_legit", "the gradient over 3 elements cancels", dtypes="f32", variants="grad*", factor=3
    ),
    Looser("kron", "the gradient is a long sum that cancels", dtypes="f32", variants="grad*", factor=10),
    Looser(
        "nn.functional.scaled_dot_product_attention",
        "the weights are rounded before their product with the values, which cancels",
        dtypes="bf16",
        factor=10,
    ),
    Gap(
        "nn.functional.linear_cross_entropy* nn.functional.normalize",
        "the CPU's log_softmax and pow round more than once, and the steps that follow cancel, so that grows large",
        dtypes="bf16",
    ),
    Looser(
        "masked.log_softmax nn.functional.embedding_bag nn.functional.kl_div",
        "PyTorch composes these of steps that each round, and then cancel",
        dtypes="bf16",
        factor=10,
    ),
    Looser(
        "module.*Conv* module.*Transformer*",
        "a weight's gradient is a long sum that cancels",
        variants="grad*",
        factor=5,
    ),
    Gap("module.nn.CTCLoss", "the CPU's result changes when concatenated targets are strided", variants="*strided"),
    Gap(
        "grid_sampler_3d",
        "with some seeds, one of the grid's many gradients cancels by a little more than ten times the tolerance",
        dtypes="f32",
        variants="grad*",
        when=lambda case: case.index in (22, 24),
    ),
    Gap(
        "cov",
        "terms cancel to a gradient of about 0, and are summed in another order than the CPU's",
        dtypes="c64",
        variants="grad*",
        when=lambda case: case.index == 24,
    ),
    Gap("extra.fused_ada* extra.fused_sgd", "the CPU ignores strides, and updates the gaps", variants="strided"),
    Looser(
        "ldexp remainder special.xlog1py xlogy",
        "a broadcast operand's gradient sums rounded terms that cancel",
        dtypes="bf16",
        variants="grad*",
        factor=10,
    ),
    NotUnique(
        "linalg.eig", "the order and the phases are arbitrary", invariants=_eigh_invariants, in_order=_sort_eigenpairs
    ),
    NotUnique(
        "linalg.eigvals", "the order is arbitrary", invariants=lambda values: [values], in_order=_sort_eigenvalues
    ),
    NotUnique("linalg.svd", "a singular vector's sign or phase is arbitrary", invariants=_svd_invariants),
    Looser("linspace linspace.*", "the CPU rounds the step, and each multiple of it", dtypes="bf16 f16", factor=10),
    Gap(
        "pow",
        "the broadcast base's gradient sums terms that cancel, in another order than the CPU's",
        dtypes="f32",
        variants="grad*",
        when=lambda case: case.index == 7,
    ),
    Gap(
        "complex mean neg",
        "a wrong dtype raises RuntimeError, as with torch 2.13, where later versions raise NotImplementedError",
        dtypes="errors",
        when=lambda case: torch.__version__ >= "2.14" and case.index < 2,
    ),
    Gap(
        "extra.scaled_mm",
        "float8_e4m3fn saturates, as with torch 2.13, where earlier versions give NaN",
        when=lambda case: torch.__version__ < "2.13" and case.sample.kwargs["out_dtype"] == torch.float8_e4m3fn,
    ),
    Gap(
        "aminmax",
        "two out= tensors that overlap are accepted, as with torch 2.13",
        dtypes="errors",
        when=lambda case: torch.__version__ >= "2.14" and case.index == 4,
    ),
    NotUnique("svd", "as for linalg.svd", invariants=lambda u, s, v: _svd_invariants(u, s, v.mH)),
    NotUnique("linalg.eigh", "an eigenvector's sign or phase is arbitrary", invariants=_eigh_invariants),
    Gap(
        "gather",
        "an out= that overlaps the index only once it has been resized is accepted",
        dtypes="errors",
        when=lambda case: case.index == 7,
    ),
    Looser(
        "logsumexp",
        "the CPU rounds each step of the result, of which the gradient is an exponential",
        dtypes="bf16 f16",
        variants="grad*",
        factor=5,
    ),
    Looser("logcumsumexp", "the gradient is a sum that cancels", dtypes="c64", variants="grad*", factor=5),
    NotUnique(
        "argsort sort",
        "the CPU's sort of a long vector is not stable, so it orders equal values differently",
        when=lambda case: (
            case.variant != "errors" and case.sample.args[0].numel() > 1000 and not case.sample.kwargs.get("stable")
        ),
        invariants=lambda *results: results,
        picks_elements=True,
        has_ties=True,
    ),
    NotUnique("msort", "as for sort", variants="grad*", invariants=lambda values: [values], has_ties=True),
    NotUnique(
        "kthvalue mode topk",
        "the index of any of several equal values is right",
        dtypes="bool u8 i* bf16 f16",
        invariants=lambda values, indices: [values],
        has_ties=True,
    ),
    Looser(
        "grid_sampler_2d grid_sampler_3d nn.functional.grid_sample",
        "the grid's gradient is a sum that cancels, scaled by the image's size",
        dtypes="f32",
        variants="grad*",
        factor=10,
    ),
    Looser(
        "nn.functional.ctc_loss module.nn.CTCLoss",
        "the gradient is the exponential of a difference of logarithms near -150",
        dtypes="f32",
        variants="grad*",
        factor=10,
    ),
    Looser(
        "nn.functional.instance_norm",
        "PyTorch rounds each sample's share of a parameter's gradient before it adds them up",
        dtypes="bf16 f16",
        variants="grad*",
        factor=10,
    ),
    Looser(
        "cross linalg.cross",
        "the CPU rounds each product before they cancel",
        dtypes="bf16",
        variants="grad*",
        factor=10,
    ),
    Looser("fft.*", "the error of each element is relative to the largest", dtypes="f32 c64 i64 bool", factor=10),
    Looser(
        "linalg.householder_product linalg.lstsq* linalg.pinv* matrix_exp ormqr pinverse",
        "the gradient is a difference of much larger terms",
        dtypes="f32 c64",
        variants="grad*",
        factor=10,
    ),
    Gap(
        "linalg.householder_product",
        "the gradient inverts reflectors that are nearly singular, losing 4 digits",
        dtypes="f32",
        variants="grad*",
        when=lambda case: case.index == 2,
    ),
    Looser(
        "linalg.svd svd",
        "the gradient divides by the gaps between singular values",
        dtypes="f32 c64",
        variants="grad*",
        factor=10,
    ),
    Gap(
        "nn.functional.scaled_dot_product_attention",
        "the gradient is rounded once more than on the CPU, to spare a copy of the weights, and one element cancels",
        dtypes="bf16",
        variants="grad*",
        when=lambda case: case.index == 24,
    ),
    Gap(
        "nn.functional.multi_head_attention_forward",
        "scores in the hundreds magnify the rounding of their products, which are summed in another order",
        dtypes="f32",
        when=lambda case: case.index in (8, 62, 142),
    ),
    Gap(
        "special.polygamma.special_polygamma_n_0",
        "two terms cancel near a negative half, and the CPU sums them in float64",
        dtypes="f32",
        variants="grad*",
        when=lambda case: case.index == 4,
    ),
    OtherStrides(
        "select_scatter slice_scatter linalg.lstsq*", "the CPU's result has gaps, as a view has, and ours is dense"
    ),
    OtherStrides(
        "*conv*[13]d extra._convolution module.nn.*Conv*[13]d",
        "which operand's memory format counts depends on the kernel that the CPU picks",
        variants="*permuted *strided",
    ),
    OtherStrides(
        "*scaled_dot_product_attention extra.*_attention",
        "the CPU has two ways to compute it, with different layouts; ours follow the inputs, as CUDA's do",
        when=lambda case: case.differentiates or not case.sample.args[0].is_contiguous(),
    ),
    OtherStrides(
        "extra.gru_cell module.nn.RNN module.nn.GRU* module.nn.LSTM* module.nn.GroupNorm extra.efficient_zeros "
        "nn.functional.max_pool1d module.nn.MaxPool1d",
        "PyTorch itself composes it otherwise on an accelerator, as for CUDA",
        variants="*permuted *strided",
    ),
    OtherStrides(
        "ldexp cdist",
        "no operand decides the order, and the CPU takes it from a tensor that its kernel makes on the way",
        variants="*permuted *strided",
        when=lambda case: any(min(x.shape, default=2) < 2 for x in case.sample.tensors()),
    ),
    OtherStrides(
        "linalg.solve_triangular",
        "the CPU's result is row-major where that spares it a copy of a conjugate view",
        dtypes="c64",
        variants="grad*",
    ),
    FaultyCpuOut("linalg.lu_solve", "with left=False the CPU turns out into a conjugate view"),
    FaultyCpuOut("nn.functional.avg_pool3d nn.functional.gelu", "the CPU leaves a strided out unwritten"),
]


def rows_for(case, kind):
    return [row for row in TABLE if isinstance(row, kind) and row.applies_to(case)]


def _matches(name, globs):
    return any(fnmatch.fnmatchcase(name, glob) for glob in globs.split())
