"""Fusing ops changes no value: one row for each rewrite that XLA or LLVM would otherwise make (src/hlo/fence.c)."""

import math

import pytest
import torch

from tests.support import assert_same, compiled, moved

NAN, INF = math.nan, math.inf
# Adding and subtracting it rounds a float32 to a whole number.
WHOLE = 12582912.0
# Enough for a loop's vectors and its remainder.
COPIES = 19


def in_loop(step, x):
    return torch.while_loop(lambda i, _: i < 1, lambda i, y: (i + 1, step(y)), (x.new_zeros((), dtype=int), x))[1]


def scattered(x, updates):
    places = torch.arange(2 * len(x), device=x.device) // 2
    return torch.zeros_like(x).index_add(0, places, torch.stack([updates, -updates], 1).flatten())


# A function, and the values of each of its arguments.
REWRITES = {
    "a * b - c * d": (lambda a, b, c, d: (a * b - c * d).sqrt(), [0.1, 0.3], [0.1, 0.7], [0.1, 0.3], [0.1, 0.7]),
    "a * b + c": (lambda a, b, c: a * b + c, [1e30, 2e19], [1e30, 2e19], [-INF, -3e38]),
    "through moves": (lambda a, b, c: c + (-(a * b)).flip(0)[None].t()[:, 0], [1e30], [1e30], [INF]),
    "through a select": (lambda a, b, c: torch.where(a.new_ones((), dtype=bool), a * b, a) + c, [1e30], [1e30], [-INF]),
    "through bits": (lambda a, b, c: (a * b).view(torch.int32).view(a.dtype) + c, [1e30], [1e30], [-INF]),
    "outer product": (lambda a, b, c: a[:, None] @ b[None] + c, [1e30], [1e30], [-INF]),
    "sum of products": (lambda a, b: (a * b).view(-1, 2).sum(1), [1e30, 1e30], [1e30, -1e30]),
    "cumsum of products": (lambda a, b: (a * b).view(-1, 2).cumsum(1), [1e30, 1e30], [1e30, -1e30]),
    "scatter of products": (lambda a, b, c: c.index_add(0, (a < 0).long(), a * b), [1e30], [1e30], [-INF]),
    "log1p(a * b)": (lambda a, b: (a * b).log1p(), [3.0, 7.0], [-1 / 3, -1 / 7]),
    "exp(a) - b": (lambda a, b: a.exp() - b, [88.75, 100.0], [3e38, INF]),
    "a * C + b * C": (lambda a, b: a * 0.25 + b * 0.25, [3e38], [3e38]),
    "(a + C) - C": (lambda a: (a + WHOLE) - WHOLE, [0.3, 1.7]),
    "(a + C) + D": (lambda a: (a + 3e38) + 3e38, [-3e38]),
    "(C - a) + D": (lambda a: (WHOLE - a) + -WHOLE, [0.3, 1.7]),
    "(a + C) * 1 - C": (lambda a: (a + WHOLE) * 1 - WHOLE, [0.3, 1.7]),
    "(a + full) - full": (lambda a: (a + torch.full_like(a, WHOLE)) - torch.full_like(a, WHOLE), [0.3, 1.7]),
    "a + 0": (lambda a: (-1 / (a + torch.zeros_like(a))).exp(), [-0.0]),
    "a + scatter": (lambda a, b: a + scattered(a, b), [1.0], [1e30]),
    "a * mask": (lambda a, b: a * (b > 0), [NAN, INF, -1.0], [0.0] * 3),
    "a * broadcast mask": (lambda a, b: a[None] * (b > 0).to(a.dtype)[:, None], [NAN, INF], [0.0] * 2),
    "a * C * D": (lambda a: a * 1e30 * 1e30, [1e-30, 0.0]),
    "a * C * broadcast": (lambda a, b: (a * 1e30)[None].repeat(2, 1) * b[0], [1e-30, 0.0], [1e30] * 2),
    "a * C * scalar": (lambda a, b: a * 1e30 * b[0], [1e-30, 0.0], [1e30] * 2),
    "(a * C) * (b * D)": (lambda a, b: (a[0] * 1e-30) * (b[0] * 1e-30), [1e30], [1e30]),
    "exp(a) * exp(b)": (lambda a, b: a.exp() * b.exp(), [200.0], [-200.0]),
    "sqrt(a) * sqrt(a)": (lambda a: a.abs().sqrt().square() - a, [2.0, 3.0]),
    "a / b / c": (lambda a, b, c: a / b / c, [0.0, 1e-30, 1e30], [1e-25, 1e-25, 1e25], [1e-25, 1e-25, 1e25]),
    "a / (b / c)": (lambda a, b, c: a / (b / c), [1e30, 1e-30], [1e30, 1e-30], [1e30, 1e-30]),
    "(a / b) / (c / d)": (lambda a, b, c, d: (a / b) / (c / d), *[[1e30, 1e-30]] * 4),
    "a / C": (lambda a: (a / 41.0, a / 3e38), [41.0 * 2**122]),
    "a / folded C": (lambda a: a / (torch.full_like(a, 1e38) + torch.full_like(a, 2e38)), [3e38]),
    "mean": (lambda a: a[:, None].repeat(1, 41).cumprod(1).mean(1).floor(), [1.0]),
    "mask / scalar": (lambda a, b: (a > 0).to(a.dtype) / b[0], [1.0, 0.0], [41.0] * 2),
    "exp(a) / exp(b)": (lambda a, b: (a.exp() / b.exp()).isnan(), [200.0, -200.0], [200.0, -200.0]),
    "a / exp(b)": (lambda a, b: (a / b.exp()).isnan(), [3e38, INF], [-87.0, 88.0]),
    "a / pow(b, c)": (lambda a, b, c: a / b.pow(c), [2.0**127], [2.0], [127.0]),
    "a / sqrt(b)": (lambda a, b: a / b.sqrt(), [41.0, 47.0, 55.0], [41.0**2, 47.0**2, 55.0**2]),
    "a / rsqrt(b)": (lambda a, b: (a / b.rsqrt()).isnan(), [0.0, INF, 1.0], [0.0, INF, -0.0]),
    "sigmoid(a) / b": (lambda a, b: (a.sigmoid() / b).isnan(), [-200.0, 0.0], [1e-37, 0.0]),
    "log(exp(a))": (lambda a: a.exp().log(), [200.0, -200.0]),
    "log(pow(a, b))": (lambda a, b: a.pow(b).log(), [0.0, -2.0, 1e30], [0.0, 3.0, 5.0]),
    "log(sqrt(a))": (lambda a: a.sqrt().log(), [-0.0, -1.0, INF]),
    "pow(exp(a), b)": (lambda a, b: a.exp().pow(b), [200.0, -200.0], [0.01, 0.01]),
    "sqrt(a * a)": (lambda a: (a * a).sqrt(), [1e30, 1e-30]),
    "rsqrt(1 / a)": (lambda a: (1 / a.abs()).rsqrt(), [0.0, INF, NAN]),
    "abs(a) >= 0": (lambda a: (a.abs() >= 0, a * a >= torch.zeros_like(a), a.relu() >= 0, a.exp() >= 0), [NAN]),
    "integers that wrap": (lambda a: (a.int() * a.int() < 0, a.int().square().abs()), [50000.0]),
    "min and max": (lambda a: (a.clamp(-1, 1), a.clamp(max=INF), a.clamp(min=-INF), a.amax(), a.relu()), [NAN, 1.0]),
    "(a * C) @ b": (lambda a, b: (a * 2.0**-100).repeat(2, 1) @ b, [2.0**100], [2.0**100]),
    "a @ mask": (lambda a, b: a.repeat(2, 1) @ (b > 0).to(a.dtype), [NAN], [0.0]),
    "c + a @ b": (lambda a, b, c: c[:2] + b[:2] @ a.view(2, -1).t()[:2].t(), [2.0**100] * 2, [1.0, -1.0], [1.0] * 2),
    "sum of sums": (lambda a: a.view(-1, 4)[0].view(2, 2).sum(0).sum(), [3e38, 3e38, -3e38, -3e38]),
    "narrow and back": (lambda a: (a.bfloat16().to(a.dtype), a.half().to(a.dtype)), [1.001, 1e30]),
}


def arguments(values, dtype=torch.float32):
    return [torch.tensor(each * COPIES, dtype=dtype) for each in values]


def assert_as_on_cpu(function, inputs, how, **tolerances):
    expected = function(*inputs)
    with torch.tpu.set_eager_mode(torch.tpu.EagerMode.DEFER_AND_FUSE):
        actual = (compiled(function) if how == "compile" else function)(*moved(inputs))
    assert_same(actual, expected, equal_nan=True, **{"rtol": 0, "atol": 0, **tolerances})


fused = pytest.mark.parametrize("how", ["fuse", "compile"])


@fused
@pytest.mark.parametrize("name", REWRITES)
def test_a_rewrite_is_not_made(name, how):
    function, *values = REWRITES[name]
    assert_as_on_cpu(function, arguments(values), how)


@pytest.mark.parametrize(
    ("dtype", "large"), [(torch.float16, 1e3), (torch.bfloat16, 1e30), (torch.float64, 1e200), (torch.complex64, 1e15)]
)
def test_other_dtypes(dtype, large):
    def function(a, b, c):
        return a * b - b * c, a * b / c / c / c, c.log() * (a.real < 0)

    assert_as_on_cpu(function, arguments([[large, 1], [large, 1], [large, 0]], dtype), "fuse", rtol=1e-6, atol=0)


def test_a_rewrite_is_not_made_across_a_loop():
    def function(a):
        return in_loop(lambda x: x - WHOLE, a + WHOLE), in_loop(lambda x: x + WHOLE, a) - WHOLE

    (a,) = arguments([[0.3, 1.7]])
    assert_same(compiled(function)(a.to("tpu")), (a.round(), a.round()), rtol=0, atol=0)


def test_nan_times_false_within_one_op(mode):
    assert (torch.tensor([NAN, INF]).to("tpu") * torch.tensor([False, False]).to("tpu")).isnan().all()


@fused
@pytest.mark.parametrize("last", [torch.softmax, torch.log_softmax, torch.logsumexp])
def test_a_wholly_masked_row_survives_scaling(last, how):
    def function(scores, hidden):
        return last(scores.masked_fill(hidden, torch.finfo().min) * 48**-0.5, -1)

    hidden = torch.arange(8)[:, None] + torch.arange(8) > 6
    assert_as_on_cpu(function, [torch.randn(8, 8), hidden], how, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("spread", [torch.var, torch.std])
@pytest.mark.parametrize("values", [[2e18, -2e18] * 64, [1e20, 1, 2], [1e-15, 3e-15], [NAN, 1], [INF, 1]])
def test_a_variance_overflows_only_where_the_cpus_does(spread, values):
    x = torch.tensor(values)
    assert_same(spread(x.to("tpu")), spread(x), equal_nan=True, rtol=1e-5, atol=0)


def test_complex_magnitudes_are_rounded_as_the_cpus_are():
    """The gradient of an infinity norm is NaN unless some element's magnitude equals the norm."""
    x = torch.randn(4000, dtype=torch.complex64, generator=torch.Generator().manual_seed(0))
    x = x * torch.logspace(-25, 25, len(x))
    assert (x.to("tpu").abs().cpu() != x.abs()).sum() <= 4
    edges = torch.tensor([0, 3e38, 1e-37j, complex(torch.inf, torch.nan), complex(1, torch.nan), complex(3e38, 3e38)])
    assert_same(edges.to("tpu").abs(), edges.abs(), rtol=1e-6, atol=0, equal_nan=True)
