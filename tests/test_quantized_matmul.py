"""torch.tpu.ops.quantized_matmul and dequantize_matrix, against their definition."""

import pytest
import torch
from torch.tpu import ops

from systolic.testing import upload_padded
from tests.support import assert_one_native_call, assert_same, compiled, for_each_target, moved, run_python

KINDS = {
    "int8 channels": {"dtype": torch.int8, "count": 1},
    "int4 channels": {"count": 1},
    "float8 channels": {"dtype": torch.float8_e4m3fn, "count": 1},
    "float8 groups": {"dtype": torch.float8_e5m2, "count": 2},
    "int8 zero points": {"dtype": torch.int8, "count": 1, "has_zero_points": True},
    "int4 groups": {"count": 3, "has_zero_points": True},
    "int4 in any order": {"count": 5, "has_zero_points": True, "has_order": True},
}


def quantized(count, dtype=torch.uint8, has_zero_points=False, has_order=False, rows=24, columns=7):
    """The operands, and the matrix."""
    torch.manual_seed(0)
    bound = 8 if dtype == torch.uint8 else 128
    values = torch.randint(-bound, bound, (rows, columns))
    codes = ops.pack_int4(values) if dtype == torch.uint8 else values.to(dtype)
    values = values if dtype == torch.uint8 else codes
    scales = (torch.rand(count, columns) / bound).half()
    zero_points = torch.randint(-bound, bound, (count, columns), dtype=torch.int8) * has_zero_points
    groups = torch.randint(count, (rows,), dtype=torch.int32) if has_order else torch.arange(rows) * count // rows
    matrix = (values.float() - zero_points[groups]) * scales[groups]
    return (codes, scales, zero_points if has_zero_points else None, groups if has_order else None), matrix


@pytest.mark.parametrize("kind", KINDS)
def test_values(kind):
    (operands, matrix), x = quantized(**KINDS[kind]), torch.randn(2, 3, 24)
    assert_same(ops.dequantize_matrix(*moved(operands)), matrix, rtol=0, atol=0)
    assert_same(ops.quantized_matmul(*moved((x, *operands))), x @ matrix)


def test_bfloat16_rounds_each_weight_once():
    (operands, matrix), x = quantized(**KINDS["int4 groups"]), torch.randn(3, 24).bfloat16()
    assert_same(ops.dequantize_matrix(*moved(operands), dtype=x.dtype), matrix.bfloat16(), rtol=0, atol=0)
    assert_same(ops.quantized_matmul(*moved((x, *operands))), (x.float() @ matrix.bfloat16().float()).bfloat16())


@pytest.mark.parametrize(("tokens", "columns"), [(0, 7), (3, 0), (1, 1), (3, 300)])
def test_sizes_that_make_no_even_tiles(tokens, columns):
    (operands, matrix), x = quantized(**KINDS["int4 groups"], columns=columns), torch.randn(tokens, 24)
    assert_same(ops.quantized_matmul(*moved((x, *operands))), x @ matrix)


def test_padded_operands():
    (operands, matrix), x = quantized(**KINDS["int4 in any order"]), torch.randn(3, 24)
    assert_same(ops.quantized_matmul(*map(upload_padded, (x, *operands))), x @ matrix)


def test_torch_compile(fresh_dynamo):
    (operands, matrix), x = quantized(**KINDS["int4 in any order"]), torch.randn(3, 24)
    function = compiled(lambda x, *each: (ops.quantized_matmul(x, *each) + 1, ops.dequantize_matrix(*each).sum(1)))
    inputs = moved((x, *operands))
    function(*inputs)
    assert_same(assert_one_native_call(function, *inputs), (x @ matrix + 1, matrix.sum(1)))


@pytest.mark.parametrize(
    ("argument", "spoil", "message"),
    [
        (0, lambda x: x[:, :12], "a uint8 holds two"),
        (0, lambda x: x.requires_grad_(), "no gradient"),
        (1, lambda x: x.int(), "codes must be"),
        (2, lambda x: x[:, 1:], "scales must be"),
        (3, lambda x: x[1:], "zero_points must have"),
        (4, lambda x: x.long(), "must be int32"),
        (4, lambda x: None, "no 5 equal groups"),
        (4, lambda x: x + 1, "out of"),
    ],
)
def test_bad_arguments_are_named(argument, spoil, message):
    arguments = [torch.randn(3, 24), *quantized(**KINDS["int4 in any order"])[0]]
    arguments[argument] = spoil(arguments[argument])
    with pytest.raises((RuntimeError, IndexError), match=message):
        ops.quantized_matmul(*moved(arguments)).cpu()


@for_each_target("v6e-1")
def test_compilers_accept_every_kind(target):
    def products(x, each):
        return [ops.quantized_matmul(x, *operands) for operands in each]

    each = [quantized(**kind, rows=240, columns=256)[0] for kind in KINDS.values()]
    assert torch.tpu.offline.compile(products, (torch.randn(8, 240).bfloat16(), each), target=target).fits


@pytest.mark.slow
def test_a_program_holds_few_of_its_layers_unpacked():
    run_python("""
        import re
        from pathlib import Path
        import torch
        from systolic.recording import Recording

        def chain(x, *layers):
            for codes, scales in zip(layers[::2], layers[1::2]):
                x = torch.tpu.ops.quantized_matmul(x, codes, scales)
            return x

        def arguments(device):
            layer = torch.full((2048, 4096), 0x88, dtype=torch.uint8), torch.ones(32, 4096)
            return [each.to(device) for each in (torch.ones(8, 4096), *layer * 16)]

        def peak():
            return int(re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1]) * 1024

        layer_bytes = 4096 * 4096 * 4
        assert torch.tpu.offline.compile(chain, arguments("meta"), "h100").temporary_bytes < 2 * layer_bytes
        given = arguments("tpu")
        Recording(chain, *given[:3])(*given[:3]).cpu()
        before = peak()
        Recording(chain, *given)(*given).cpu()
        assert peak() - before < 3 * layer_bytes, (peak() - before) / layer_bytes
    """)
