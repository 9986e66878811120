"""What the text of a program must show for XLA to move few bytes, and that those forms give the right values."""

import re

import pytest
import torch
import torch.nn.functional as F

from systolic import _C, testing
from systolic._offline.tracing import trace
from systolic._runtime import targets
from tests import versions
from tests.fake_machine import FakeMachine
from tests.support import assert_same, moved, programs_in, run_python
from tests.tpu_text import text_for

BF16 = torch.bfloat16
aten = torch.ops.aten


def signatures(text, instruction):
    """The types of the operands and then the results, for each such instruction."""
    pattern = rf'"stablehlo\.{instruction}"(?:.*\(\{{\n(?:.*\n)*?  \}}\))?.* : (\(.*)'
    return [re.findall(r"tensor<(\w+)>", each) for each in re.findall(pattern, text)]


def for_tpu(instruction, function, *inputs):
    return signatures(text_for("v5e-1", function, *inputs), instruction)


def blank(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype)


def launched(function, *inputs):
    """The text of the new programs that the function runs on this device."""
    torch.tpu.synchronize()
    with torch.tpu.set_eager_mode(torch.tpu.EagerMode.DEFER_AND_FUSE), torch.tpu.explain() as explanation:
        kept = function(*inputs)
        torch.tpu.synchronize()
    del kept
    return "".join(programs_in(explanation))


def test_bfloat16_products_are_widened_only_on_the_host():
    x, y = blank(3, 37), blank(37, 5)
    assert for_tpu("dot_general", torch.mm, x, y) == [["3x37xbf16", "37x5xbf16", "3x5xbf16"]]
    assert for_tpu("dot_general", torch.addmm, blank(5), x, y) == [["3x37xbf16", "37x5xbf16", "3x5xf32"]]
    if torch.tpu.runtime() == "host":
        assert signatures(launched(torch.mm, *moved((x, y))), "dot_general") == [["3x37xf32", "37x5xf32", "3x5xf32"]]


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8])
def test_int_mm(dtype):
    torch.manual_seed(0)
    limits = torch.iinfo(dtype)
    x = torch.randint(limits.min, limits.max + 1, (17, 600), dtype=dtype)
    y = torch.randint(-128, 128, (600, 8), dtype=torch.int8)
    x[0], x[1], y[:, 0], y[:, 1] = limits.min, limits.max, -128, 127
    assert for_tpu("dot_general", torch._int_mm, x, y) == [["17x600xi8", "600x8xi8", "17x8xi32"]]
    assert_same(torch._int_mm(*moved((x, y))), x.int() @ y.int())


@pytest.mark.parametrize(
    ("convolve", "weight", "is_fused"),
    [
        (F.conv2d, (8, 8, 3, 3), True),
        (lambda *inputs: F.conv2d(*inputs, groups=2), (8, 4, 3, 3), True),
        (lambda *inputs: F.conv2d(*inputs, groups=8), (8, 1, 3, 3), False),
        (lambda *inputs: F.conv_transpose2d(*inputs, stride=2), (8, 8, 2, 2), False),
    ],
)
def test_a_convolution_is_rounded_only_after_its_bias(convolve, weight, is_fused):
    inputs = blank(2, 8, 8, 8), blank(*weight), blank(8)
    ((*_, on_tpu),), text = for_tpu("convolution", convolve, *inputs), text_for("h100", convolve, *inputs)
    ((*_, on_gpu),) = signatures(text, "convolution")
    assert (on_tpu.endswith("xf32"), on_gpu.endswith("xbf16")) == (True, is_fused)
    if is_fused:
        job = _C.OfflineJob(text, targets.prepare("h100").name)
        assert b"convBiasActivationForward" in job.analyze()["optimized"]


def test_a_strided_convolution_stays_narrow_and_pads_both_ends_alike():
    text = text_for("v5e-1", lambda x, w: F.conv2d(x, w, stride=2, padding=1), blank(2, 3, 8, 8), blank(4, 3, 3, 3))
    assert signatures(text, "convolution") == [["2x3x8x8xbf16", "4x3x3x3xbf16", "2x4x4x4xbf16"]]
    assert "padding = dense<[[1, 1], [1, 1]]>" in text


def test_arithmetic_on_bfloat16_tensors_stays_narrow():
    assert "xf32" not in text_for("v5e-1", lambda x, y: x * y + x - y, blank(4, 4), blank(4))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, index, rows: x.index_add(0, index, rows),
        lambda x, index, rows: x.index_put((index,), rows, accumulate=True),
        lambda x, index, rows: aten.embedding_dense_backward(rows, index, len(x), 3, False),
    ],
    ids=["index_add", "index_put", "embedding"],
)
def test_adding_a_few_rows_makes_no_wide_copy(function):
    index = torch.tensor([3, 99, 0, 3, 99, 7, 99])
    inputs = torch.arange(400.0).view(100, 4).remainder(9).to(BF16), index, torch.arange(28.0).view(7, 4).to(BF16)
    assert "100x4xf32" not in text_for("v5e-1", function, *inputs)
    assert_same(function(*moved(inputs)), function(*inputs), rtol=0, atol=0)


@pytest.mark.parametrize("rows", [1, 9])
@pytest.mark.parametrize(
    ("prepare", "has_runs"),
    [
        (lambda y: y.repeat_interleave(3, 1), True),
        (lambda y: y.repeat_interleave(3, 1).mT * 2, True),
        (lambda y: y.repeat(1, 3, 1, 1), False),
        (lambda y: y.repeat_interleave(3, 1) * torch.arange(6, device=y.device)[:, None, None], False),
        (lambda y: y.repeat_interleave(3, 0).transpose(0, 1), True),
        (lambda y: y.repeat_interleave(3, 1).view(6, 2, 4, 4).transpose(0, 1), False),
    ],
)
def test_products_with_repeated_matrices(prepare, has_runs, rows):
    torch.manual_seed(0)
    x, y = (torch.randint(-4, 5, shape).float() for shape in [(2, 6, rows, 4), (2, 2, 4, 4)])
    with torch.tpu.set_eager_mode(torch.tpu.EagerMode.DEFER_AND_FUSE):
        assert_same(x.to("tpu") @ prepare(y.to("tpu")), x @ prepare(y))
    if not has_runs:
        assert "optimization_barrier" not in text_for("v5e-1", lambda x, y: x @ prepare(y), x, y)


@pytest.mark.parametrize(
    ("function", "shapes", "padded"),
    [
        (lambda x, y: x @ y.repeat_interleave(3, 1).mT, [(2, 6, 5, 4), (2, 2, 7, 4)], [[2], [2]]),
        (lambda x, y: x @ y.repeat_interleave(3, 1), [(2, 6, 5, 7), (2, 2, 7, 4)], [[2, 3], [2]]),
        (lambda x, y: x @ y.repeat_interleave(3, 1), [(5, 6, 2, 4), (5, 2, 4, 4)], [[0], [0]]),
        (
            lambda ids, rows: aten.embedding_dense_backward(rows, ids.long(), 999, 2, False),
            [(2, 5), (2, 5, 3)],
            [[1]] * 2,
        ),
        (lambda x, ids, rows: x.index_add(1, ids.long(), rows), [(2, 700), (9,), (2, 9)], [[1], [0], [1]]),
        pytest.param(
            lambda x, y: torch._int_mm(x.byte() + 200, y.char()),
            [(17, 9), (9, 8)],
            [[1], [0]],
            marks=versions.needs_torch("2.12", "multiplies no unsigned bytes on the CPU"),
        ),
    ],
)
def test_padding_does_not_leak(function, shapes, padded):
    torch.manual_seed(0)
    inputs = [torch.randint(4, shape).to(BF16) for shape in shapes]
    with torch.tpu.set_eager_mode(torch.tpu.EagerMode.DEFER_AND_FUSE):
        assert_same(function(*map(testing.upload_padded, inputs, padded)), function(*inputs), rtol=0, atol=0)


def test_one_query_reads_each_repeated_key_once():
    query, key = blank(2, 6, 1, 8), blank(2, 2, 5, 8)
    ((_, read, _),) = for_tpu("dot_general", lambda q, k: q @ k.repeat_interleave(3, 1).mT, query, key)
    assert read == "4x8x5xbf16"


def test_a_weight_is_updated_after_the_backward_pass_has_read_it():
    model = torch.nn.Sequential(torch.nn.Linear(3, 11), torch.nn.ReLU(), torch.nn.Linear(11, 13))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step(x):
        model(x).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    torch.tpu.init()
    text = trace(step, [torch.ones(7, 3)], {}).recorded.stablehlo(_C.PRINT_FOR_TPU, "v5e-1")
    assert signatures(text, "optimization_barrier") == [["13x11xf32", "11xf32"] * 2]


ROOTED = """
    import torch, torch.distributed as dist
    from torch.testing._internal.distributed.fake_pg import FakeStore
    from systolic import _C
    from systolic._runtime import targets
    from systolic._offline.tracing import trace

    def step(x, part, whole):
        dist.broadcast(x, 0)
        dist.scatter(part, list(whole), 0)
        return x + 1, part + 1

    torch.tpu.init()
    dist.init_process_group("fake", rank=0, world_size=4, store=FakeStore())
    inputs = [torch.empty(shape, dtype=torch.bfloat16) for shape in [(3, 3), (7,), (4, 7)]]
    print(trace(step, inputs, {}, "v5e-4").recorded.stablehlo(_C.PRINT_FOR_TPU, "v5e-4"))
"""


def test_16_bit_broadcasts_and_scatters_travel_in_pairs():
    text = run_python(ROOTED).stdout
    assert signatures(text, "all_reduce") == [["1x5xi32", "1x5xi32"]]
    assert signatures(text, "reduce_scatter") == [["4x4xi32", "1x4xi32"]]


def test_dropout_runs_the_cipher_once_with_its_13_rounds():
    """`rng_bit_generator` has 20, so it cannot give the same bits: openxla/xla 4ead671, xla/hlo/builder/lib/prng.cc."""
    shifts = for_tpu("shift_left", lambda x: F.dropout(x, 0.1), blank(4, 6))
    assert len(shifts) == 13


def test_on_an_accelerator(tmp_path):
    machine = FakeMachine(tmp_path)
    machine.add_pci_device()
    assert " passed" in machine.run_pytest(__file__, "-k", "int_mm or few_rows or repeated").stdout
