"""The forms in which the host runs products and extremes quickly, each of which has its own ways of being wrong."""

import functools
import itertools
import math

import pytest
import torch

from systolic import testing
from systolic.recording import Recording
from tests.support import assert_same, run_python


def whole_numbers(*shape):
    """Their products and sums are exact in float32, so that any order of summing gives the same bits."""
    return torch.randint(-4, 5, shape).bfloat16()


def product(x, y):
    return (x.float() @ y.float()).bfloat16()


assert_exact = functools.partial(assert_same, rtol=0, atol=0, equal_nan=True)


def test_a_large_product_makes_no_wide_copy_of_its_weight():
    x, weight = (torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in [(8, 256), (512, 256)])
    text = Recording(torch.nn.functional.linear, x, weight).stablehlo
    assert "512x256xbf16" in text
    assert "512x256xf32" not in text
    assert "tensor<256x512x" not in text


@pytest.mark.parametrize(
    ("batch", "rows", "terms", "columns"),
    [
        ((), 2, 257, 129),
        ((), 67, 3, 5501),
        ((), 3, 8193, 2),
        ((), 1, 200, 100),
        ((), 1, 4100, 5),
        ((1,), 5, 131, 130),
        ((3,), 9, 64, 300),
    ],
)
def test_narrow_products_run_with_any_part_transposed(batch, rows, terms, columns):
    x, y = whole_numbers(*batch, rows, terms), whole_numbers(*batch, terms, columns)

    def every_order(x, x_turned, y, y_turned):
        pairs = list(itertools.product([x, x_turned.mT], [y, y_turned.mT]))
        return [a @ b for a, b in pairs] + [((a + 1) @ b).mT.contiguous() for a, b in pairs]

    operands = [each.contiguous().to("tpu") for each in (x, x.mT, y, y.mT)]
    results = Recording(every_order, *operands)(*operands)
    for result, expected in zip(results, [product(x, y)] * 4 + [product(x + 1, y).mT] * 4, strict=True):
        assert_exact(result, expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("is_turned", [False, True])
def test_a_product_sees_each_new_value_at_its_weights_address(dtype, is_turned):
    x = whole_numbers(64, 256).to(dtype)
    weight = torch.zeros(256, 256, dtype=dtype, device="tpu")
    for step in range(6):
        values = whole_numbers(256, 256).to(dtype)
        if step % 2:
            weight.mul_(0).add_(values.to("tpu"))
        else:
            del weight
            weight = values.to("tpu")
        result = x.to("tpu") @ (weight.T if is_turned else weight)
        assert_exact(result, (x.float() @ (values.T if is_turned else values).float()).to(dtype))


@pytest.mark.parametrize("is_turned", [False, True])
@pytest.mark.parametrize("upload", [lambda x: x.to("tpu"), testing.upload_padded])
def test_an_infinity_or_nan_reaches_only_its_own_row_and_column(is_turned, upload):
    # Kernels take terms in pairs, so with an odd count they could read the start of the next row.
    x, y = whole_numbers(7, 131), whole_numbers(131, 133)
    x[1, 0], x[4, -1], y[0, 5], y[-1, 9] = math.nan, math.inf, -math.inf, math.nan
    on_device = upload(y.T.contiguous()).T if is_turned else upload(y)
    assert_exact(upload(x) @ on_device, (x.float()[:, :, None] * y.float()).sum(1).bfloat16())


def test_a_narrow_product_sums_in_float32():
    x, y = torch.ones(4, 8192, dtype=torch.bfloat16), torch.ones(8192, 4, dtype=torch.bfloat16)
    assert_exact(x.to("tpu") @ y.to("tpu"), product(x, y))


def test_a_narrow_product_is_loaded_from_disk(tmp_path):
    script = """
        import torch
        from systolic import _C

        x, y = torch.full((8, 256), 2.0).bfloat16().to("tpu"), torch.full((256, 256), {}).bfloat16().to("tpu")
        print((x @ y).cpu().unique().item(), torch.tpu.stats()["compiles"])
        _C.settle()
    """
    outputs = [run_python(script.format(value), {"TORCH_TPU_CACHE_DIR": tmp_path}).stdout for value in (1.0, 3.0)]
    assert [each.split() for each in outputs] == [["512.0", "1"], ["1536.0", "0"]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("upload", [lambda x: x.to("tpu"), testing.upload_padded])
def test_extremes_keep_infinities_and_nans_of_either_sign(dtype, upload):
    x = torch.randn(9, 5001).to(dtype)
    x[1], x[2], x[3], x[4] = -x[1].abs(), x[2].abs(), -math.inf, math.inf
    x[5, 77], x[6, 5000] = math.nan, math.nan
    x[6, 5000:].view({2: torch.int16, 4: torch.int32, 8: torch.int64}[dtype.itemsize]).fill_(-1)
    x[7, 3], x[7, 4] = math.inf, -math.inf
    for extreme, dim in itertools.product([torch.amax, torch.amin], [0, 1, (0, 1)]):
        assert_exact(extreme(upload(x), dim), extreme(x, dim))


def test_a_long_sum_keeps_its_precision():
    # The plugin's library for reductions, which is faster, is off by a hundredth here.
    x = torch.full((1 << 20, 4), 0.1)
    torch.testing.assert_close(x.to("tpu").sum(0).cpu(), x.double().sum(0).float(), rtol=1e-5, atol=0)
