"""float8 casts, float4, complex32, and quantization-aware training. tests/opinfo has the scaled products' values."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from torch.ao import quantization

from tests import versions
from tests.support import assert_same, compiled, counted
from tests.test_bits import FLOAT8S, bytes_of, fused

FLOAT4 = torch.float4_e2m1fn_x2
pytestmark = pytest.mark.filterwarnings("ignore:ComplexHalf support is experimental")


@pytest.mark.parametrize("dtype", FLOAT8S, ids=str)
def test_a_cast_to_float8_rounds_overflows_and_underflows_as_on_the_cpu(dtype):
    ties = torch.arange(-(2**15), 2**15, dtype=torch.int32) << 16
    x = torch.cat([ties, ties + 1, ties + 0xFFFF]).view(torch.float32)
    expected, actual = x.to(dtype), x.to("tpu").to(dtype).cpu()
    if dtype == torch.float8_e4m3fn and torch.__version__ < "2.13":
        # The device saturates with every version, and the CPU only with later ones.
        expected = x.clamp(-448, 448).to(dtype)
    is_nan = expected.float().isnan()
    assert torch.equal(actual.float().isnan(), is_nan)
    assert torch.equal(actual.view(torch.uint8)[~is_nan], expected.view(torch.uint8)[~is_nan])


@pytest.mark.parametrize("dtype", [*FLOAT8S, FLOAT4, torch.complex32], ids=str)
def test_zeros_have_no_bit_set(dtype):
    assert not any(bytes_of(torch.zeros(3, dtype=dtype, device="tpu")))


def every_float4():
    return torch.arange(256, dtype=torch.uint8).view(16, 16).view(FLOAT4)


def float4_moves(x, index):
    written = torch.zeros_like(x)
    written[2:5, ::2] = x[:3, 8:]
    views = [x.view(torch.int32) + 1, (x.view(torch.uint8) ^ 8).view(FLOAT4), x.view(torch.float16).view(FLOAT4)[1:]]
    joins = [torch.cat([x, x[:3]]), torch.stack([x, x]), x.repeat(2, 1), x.flip(0), x.roll(1), F.embedding(index, x)]
    return [written, x.T.contiguous(), x == x.T, x != x.T, torch.where(x == x.T, x, x[:1]), *views, *joins]


@pytest.mark.usefixtures("fresh_dynamo")
@pytest.mark.parametrize("wrap", [lambda function: function, compiled], ids=["eager", "compiled"])
@versions.needs_torch("2.13", "has no where for float4 on the CPU")
def test_float4_is_moved_viewed_and_compared(wrap):
    x, index = every_float4(), torch.tensor([3, 0, 15])
    with fused():
        results = wrap(float4_moves)(x.to("tpu"), index.to("tpu"))
        torch.tpu.synchronize()
    for actual, expected in zip(results, float4_moves(x, index), strict=True):
        assert (actual.dtype, actual.shape, bytes_of(actual)) == (expected.dtype, expected.shape, bytes_of(expected))


def test_float4_is_printed_saved_and_loaded():
    x, file = every_float4(), io.BytesIO()
    assert repr(x[0, :2].to("tpu")) == "tensor([0., 1.], device='tpu:0', dtype=torch.float4_e2m1fn_x2)"
    torch.save(x.to("tpu"), file)
    file.seek(0)
    loaded = torch.load(file)
    assert (loaded.device.type, loaded.dtype, bytes_of(loaded)) == ("tpu", FLOAT4, bytes_of(x))


@pytest.mark.parametrize(
    "compute",
    [
        lambda x: x.float(),
        lambda x: x.view(torch.uint8).to(FLOAT4),
        lambda x: x + x,
        lambda x: x @ x,
        lambda x: x < x.T,
        lambda x: x.sum(),
        lambda x: x.cumsum(0),
        lambda x: x.max(0),
        lambda x: x.sort(),
        lambda x: torch.maximum(x, x),
        lambda x: x.fill_(1),
    ],
)
def test_nothing_computes_with_the_bytes_of_float4(compute):
    x = every_float4().to("tpu")
    with pytest.raises(NotImplementedError, match="float4"):
        compute(x)
    assert bytes_of(x) == list(range(256))


def scale(*shape, dtype=torch.float32):
    return torch.ones(shape).to(dtype).to("tpu")


def by_recipe(x, scales, recipe, swizzle="NO_SWIZZLE"):
    recipe, swizzle = F.ScalingType.__members__[recipe], F.SwizzleType.__members__[swizzle]
    return F.scaled_mm(x, x.T, scales, recipe, scales, recipe, swizzle, swizzle)


@pytest.mark.parametrize(
    ("multiply", "message"),
    [
        (lambda x: torch._scaled_mm(x, x.T, scale(4, 3), scale(3, 4)), r"scale_a must have one element, the shape"),
        (lambda x: torch._scaled_mm(x, x.T, *[scale(4, 8, dtype=torch.float8_e8m0fnu)] * 2), "must have 1024 elements"),
        (lambda x: torch._scaled_mm(x, x.T.view(FLOAT4), scale(), scale()), "two float8 or two float4"),
        (lambda x: torch._scaled_mm(x.view(FLOAT4), x.T.view(FLOAT4), scale(), scale()), "give an out_dtype"),
        (lambda x: by_recipe(x, scale(2, 4), "BlockWise1x128"), r"scale_a must have the shape \[4, 2\]"),
        (lambda x: by_recipe(x, scale(4, 2, dtype=torch.int32), "BlockWise1x128"), "must be float32"),
        (lambda x: by_recipe(x, scale(4, 2), "BlockWise1x128", "SWIZZLE_32_4_4"), "can be swizzled"),
        (lambda x: by_recipe(x, [scale(), scale()], "TensorWise"), "one scale and its ScalingType"),
    ],
)
def test_scales_that_do_not_fit_are_refused(multiply, message):
    with pytest.raises((RuntimeError, ValueError), match=message):
        multiply(scale(4, 256, dtype=torch.float8_e4m3fn))


@pytest.mark.parametrize("block", [32, 128])
def test_new_counts_of_rows_need_no_new_program_for_block_scales(block):
    def multiply(rows):
        x = torch.ones(rows, 256, dtype=torch.float8_e4m3fn).to("tpu")
        if block == 128:
            return torch._scaled_mm(x, weight.T, scale(rows, 2), scale(2, 1), out_dtype=torch.float32)
        swizzled = scale(128 * 8, dtype=torch.float8_e8m0fnu)
        return torch._scaled_mm(x, weight.T, swizzled, swizzled, out_dtype=torch.float32)

    weight = scale(16, 256, dtype=torch.float8_e4m3fn)
    for rows in (40, 41, 43, 44):
        multiply(rows).cpu()
    with counted() as growth:
        assert_same(multiply(47), torch.full((47, 16), 256.0))
    assert growth["programs"] == 0


def test_halves_become_complex32_as_on_the_cpu():
    def function(x):
        z = torch.complex(x, x.flip(0))
        w = z * torch.view_as_complex(x.view(-1, 2)).repeat(2).conj() + x * 1j
        return w, w.abs(), w.imag, torch.view_as_real(w), w + x.bfloat16(), w + x.double(), w.view(torch.int32)

    x = torch.arange(-4, 4, dtype=torch.float16) / 2
    assert_same(function(x.to("tpu")), function(x))


def test_complex32_is_computed_as_complex64_and_rounded_once():
    def function(z):
        return z.exp(), z / z.T, z.sum(0), z.prod(1), z.cumsum(0), z @ z, z.sqrt(), z.angle(), z.mean()

    z = torch.randn(4, 4, dtype=torch.complex64).chalf()
    expected = [each.chalf() if each.is_complex() else each.half() for each in function(z.cfloat())]
    assert_same(list(function(z.to("tpu"))), expected)


@pytest.mark.parametrize("compute", [torch.linalg.inv, torch.linalg.eigh, torch.linalg.svd, torch.linalg.cholesky])
def test_linear_algebra_refuses_complex32_as_it_does_halves(compute):
    with pytest.raises(RuntimeError, match=r"complex32|ComplexHalf"):
        compute(torch.eye(2).chalf().to("tpu"))


SYMMETRIC = {"dtype": torch.qint8, "qscheme": torch.per_channel_symmetric, "quant_min": -128, "quant_max": 127}
MOVING = quantization.MovingAveragePerChannelMinMaxObserver
QUANTIZERS = {
    "observer": lambda: quantization.PerChannelMinMaxObserver(ch_axis=1),
    "float zero points": lambda: quantization.FakeQuantize(MOVING, qscheme=torch.per_channel_affine_float_qparams),
    "plain": lambda: quantization.FakeQuantize(MOVING, **SYMMETRIC),
    "fused": lambda: quantization.FusedMovingAvgObsFakeQuantize(MOVING, **SYMMETRIC),
    "fused, affine": lambda: quantization.FusedMovingAvgObsFakeQuantize(MOVING, qscheme=torch.per_channel_affine),
}


@pytest.mark.parametrize("name", QUANTIZERS)
def test_a_new_observer_of_channels_takes_its_size_from_the_first_input(name):
    def run(device):
        quantizer, results = QUANTIZERS[name]().to(device), []
        for batch in batches:
            x = batch.to(device, copy=True).requires_grad_()
            y = quantizer(x)
            results += [y, *torch.autograd.grad(y.sum(), x)]
        return results, quantizer.calculate_qparams(), dict(quantizer.state_dict())

    batches = torch.randn(3, 4, 3, 5)
    assert_same(run("tpu"), run("cpu"))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:Please use quant_min")
def test_quantization_aware_training_matches_the_cpu():
    def train(model, device):
        optimizer, losses = torch.optim.SGD(model.to(device).parameters(), 0.05), []
        for _ in range(3):
            optimizer.zero_grad()
            losses.append(model(x.to(device)).square().mean())
            losses[-1].backward()
            optimizer.step()
        return losses, dict(model.state_dict())

    x = torch.randn(2, 3, 5, 5)
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.ReLU(), torch.nn.Flatten(), torch.nn.Linear(36, 2))
    model.qconfig = quantization.get_default_qat_qconfig("x86")
    model = quantization.prepare_qat(model)
    with counted() as growth:
        actual = train(copy.deepcopy(model), "tpu")
    assert growth["fallbacks"] == 0
    assert_same(actual, train(model, "cpu"))
