"""Pointwise ops over a far wider range than OpInfo's samples, and at the special values."""

import math

import pytest
import torch
from scipy import special

EDGES = [0.0, -0.0, 0.5, -0.5, 1, -1, 2, -2, math.inf, -math.inf, math.nan]
RELATIVE_ERROR = {torch.float32: 2e-5, torch.float64: 1e-11}

UNARY = """sign signbit angle ceil trunc round frac exp2 expm1 log2 log10 log1p tan asin acos atan sinh cosh asinh
    acosh atanh sigmoid logit erf erfc erfinv lgamma digamma special_erfcx special_log_ndtr special_ndtri
    special_entr special_i0e special_i1e special_spherical_bessel_j0 silu mish softplus log_sigmoid elu hardswish
    softshrink"""
BINARY = "floor_divide fmod remainder atan2 hypot copysign logaddexp logaddexp2 xlogy fmax minimum pow"
# The CPU's own are far from full precision.
BY_SCIPY = {
    "special_bessel_j0": special.j0,
    "special_bessel_j1": special.j1,
    "special_bessel_y0": special.y0,
    "special_bessel_y1": special.y1,
    "special_modified_bessel_i0": special.i0,
    "special_modified_bessel_i1": special.i1,
    "special_modified_bessel_k0": special.k0,
    "special_modified_bessel_k1": special.k1,
    "special_scaled_modified_bessel_k0": special.k0e,
    "special_scaled_modified_bessel_k1": special.k1e,
    "special_airy_ai": lambda x: special.airy(x)[0],
}

dtypes = pytest.mark.parametrize("dtype", RELATIVE_ERROR, ids=str)


def spread(dtype, count, largest):
    sizes = torch.cat([torch.logspace(-20, math.log10(largest), count), torch.linspace(0.013, 11.99, count)])
    return torch.cat([sizes, -sizes]).to(dtype)


def check(function, *inputs, reference=None, floor=0.0):
    """Errors are measured against a double-precision result, or against `floor` where the result is smaller."""
    actual = function(*(x.to("tpu") for x in inputs)).cpu()
    expected = torch.as_tensor((reference or function)(*(x.double() for x in inputs))).to(actual.dtype)
    error, flushed = RELATIVE_ERROR[inputs[0].dtype], 1000 * torch.finfo(inputs[0].dtype).tiny
    wrong = ~torch.isclose(actual.double(), expected.double(), error, error * floor + flushed, equal_nan=True)
    rows = torch.stack([column.double()[wrong] for column in torch.broadcast_tensors(*inputs, actual, expected)], 1)
    assert not wrong.any(), f"{len(rows)} differ; inputs, result and expected result: {rows[:6].tolist()}"


@dtypes
@pytest.mark.parametrize("name", UNARY.split())
def test_unary(name, dtype):
    x = torch.cat([spread(dtype, 400, 1e4), torch.tensor(EDGES, dtype=dtype)])
    has_roots = name in {"lgamma", "digamma", "logit", "hardswish"}
    check(getattr(torch.ops.aten, name), x, floor=has_roots)


@dtypes
@pytest.mark.parametrize("name", BY_SCIPY)
def test_bessel(name, dtype):
    x = spread(dtype, 400, 20 if "airy" in name else 80)
    oscillates = "modified" not in name
    check(getattr(torch.ops.aten, name), x, reference=lambda x: BY_SCIPY[name](x.numpy()), floor=oscillates * 0.1)


@dtypes
@pytest.mark.parametrize("name", BINARY.split())
def test_binary(name, dtype):
    values = torch.tensor([*EDGES, 0.1, -7.3, 3, 100], dtype=dtype)
    check(getattr(torch, name), values[:, None], values, floor="log" in name)


@dtypes
@pytest.mark.parametrize(("function", "reference"), [("igamma", special.gammainc), ("igammac", special.gammaincc)])
def test_incomplete_gamma(function, reference, dtype):
    a = torch.logspace(-2, 5.5, 60, dtype=dtype)[:, None]
    x = (a + torch.linspace(-4, 4, 33, dtype=dtype) * (a.sqrt() + 1)).abs()
    check(getattr(torch, function), a, x, reference=lambda a, x: reference(a.numpy(), x.numpy()), floor=0.1)
    edges = torch.tensor([0, -1, 1, math.inf], dtype=dtype)
    check(getattr(torch, function), edges[:, None], edges)


@dtypes
def test_zeta(dtype):
    s = torch.tensor([0.5, 1, 1.01, 2, 3, 4.5, 10, 30], dtype=dtype)[:, None]
    check(torch.special.zeta, s, torch.tensor([-20.25, -3, -0.75, 0, 0.1, 1, 2.5, 9, 50, 1e4], dtype=dtype))


@pytest.mark.parametrize("kind", "tuvw")
def test_chebyshev_of_high_degree(kind):
    x = torch.tensor([-1.01, -1, -0.9, 0.1, 0.6, 1, 1.01], dtype=torch.float64)[:, None]
    degrees = torch.tensor([-1, 0, 1, 2.7, 32, 33, 100], dtype=torch.float64)
    check(getattr(torch.special, f"chebyshev_polynomial_{kind}"), x, degrees, floor=1)


def test_powers_of_the_base_are_exact():
    exponents = torch.arange(-126.0, 128)
    assert torch.equal(exponents.to("tpu").exp2().cpu(), exponents.exp2())
    assert torch.equal(exponents.exp2().to("tpu").log2().cpu(), exponents)
    assert torch.equal((10 ** torch.arange(11)).to("tpu").log10().cpu(), torch.arange(11.0))


def test_results_that_must_round_as_on_the_cpu():
    x = torch.linspace(-50, 50, 999)
    for function in (
        lambda x: x.round(decimals=2),
        lambda x: x.round(decimals=-1),
        lambda x: torch.linspace(0, 98, 50, dtype=torch.int64, device=x.device),
        lambda x: x.long() ** x.long().flip(0).mul(3),
        lambda x: torch.ldexp(x * 1e-30, torch.full_like(x, 200, dtype=torch.int32)),
    ):
        assert torch.equal(function(x.to("tpu")).cpu(), function(x))


def test_integer_division_by_zero_raises(mode):
    x = torch.arange(3, device="tpu")
    for divide in (lambda: x // 0, lambda: x % x):
        with pytest.raises(RuntimeError, match="ZeroDivisionError"):
            divide().cpu()


def test_failed_assertion_raises(mode):
    with pytest.raises(RuntimeError, match="the message"):
        torch._assert_async(torch.zeros((), device="tpu"), "the message")


@pytest.mark.parametrize("optimizer", ["Adam", "AdamW", "SGD", "Adagrad"])
def test_fused_optimizer_under_grad_scaler(optimizer, mode):
    def train(device, fused):
        weight = torch.linspace(-1, 1, 6).to(device).requires_grad_()
        stepper = getattr(torch.optim, optimizer)([weight], lr=0.1, weight_decay=0.1, fused=fused)
        scaler = torch.amp.GradScaler(device, init_scale=4, growth_interval=2)
        for factor in (1, math.inf, 2, 3, 1):
            stepper.zero_grad()
            scaler.scale(weight.square().sum() * factor).backward()
            scaler.step(stepper)
            scaler.update()
        return weight.detach().cpu(), scaler.get_scale()

    torch.testing.assert_close(train("tpu", True), train("cpu", False))


def test_fused_optimizer_follows_strides():
    storage, grad = torch.arange(8.0, device="tpu"), torch.ones(4, device="tpu")
    flags = {"nesterov": False, "maximize": False, "is_first_step": False}
    torch._fused_sgd_([storage[::2]], [grad], [], weight_decay=0, momentum=0, lr=0.5, dampening=0, **flags)
    assert storage.tolist() == [-0.5, 1, 1.5, 3, 3.5, 5, 5.5, 7]
