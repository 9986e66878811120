"""Attention in tiles, against the CPU's in double precision."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from systolic import testing
from systolic.recording import Recording
from tests.support import assert_same, compiled, counted, for_each_target, moved, run_python

# Just over the most scores that are computed at once, and no multiple of a tile.
QUERIES, KEYS = 1030, 1100


def operands(queries=QUERIES, keys=KEYS, heads=2, key_heads=2, dtype=torch.float32):
    torch.manual_seed(0)
    shapes = [(2, heads, queries, 8), (2, key_heads, keys, 8), (2, key_heads, keys, 8)]
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


def with_gradients(function, inputs):
    output = function(*inputs)
    weights = torch.linspace(-1, 1, output.numel()).view(output.shape).to(output)
    return [output, *torch.autograd.grad(output, [each for each in inputs if each.requires_grad], weights)]


def assert_matches(function, reference, inputs, tolerance=2e-5, on_device=None):
    exact = [
        each.detach().double().requires_grad_(each.requires_grad) if each.is_floating_point() else each
        for each in inputs
    ]
    with counted() as growth:
        actual = with_gradients(function, on_device or moved(inputs))
    assert growth["padding_faults"] == 0
    assert_same(actual, with_gradients(reference, exact), rtol=tolerance, atol=tolerance, check_dtype=False)


def padded(tensor, dims):
    return testing.upload_padded(tensor, dims).requires_grad_(tensor.requires_grad)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ({}, {}),
        ({}, {"is_causal": True, "scale": 0.7}),
        ({"queries": 2100, "keys": 600}, {"is_causal": True}),
        ({"heads": 4}, {"enable_gqa": True}),
    ],
)
def test_long_attention(shape, options):
    def attend(*inputs):
        return F.scaled_dot_product_attention(*inputs, **options)

    assert "stablehlo.while" in Recording(attend, *(each.detach() for each in operands(**shape))).stablehlo
    assert_matches(attend, attend, operands(**shape))


def masks():
    torch.manual_seed(1)
    hides_rows = torch.rand(QUERIES, KEYS) > 0.5
    hides_rows[3], hides_rows[600, :700] = False, False
    huge = torch.zeros(2, 1, QUERIES, KEYS).masked_fill(~hides_rows, torch.finfo(torch.float32).min)
    return {
        "whole rows": hides_rows,
        "keys": torch.arange(KEYS) < torch.tensor([5, 900]).view(2, 1, 1, 1),
        "lowest float": huge,
        "trained": torch.randn(2, 1, KEYS, requires_grad=True),
    }


def masked_reference(query, key, value, mask):
    bias = mask if mask.is_floating_point() else torch.where(mask, 0, -math.inf)
    # The lowest float swallows the scores in single precision, as it does in double.
    return torch._safe_softmax(query @ key.mT / math.sqrt(8) + bias, -1) @ value


def splash_reference(length, window):
    distance = torch.arange(length)[:, None] - torch.arange(length)
    mask = None if window is None else (distance >= 0) & (distance <= window)
    return lambda *inputs: F.scaled_dot_product_attention(*inputs, mask, enable_gqa=True)


@pytest.mark.parametrize(
    ("backend", "loops", "is_one_op"),
    [
        ("FLASH_ATTENTION", True, True),
        ("EFFICIENT_ATTENTION", True, True),
        ("OVERRIDEABLE", False, True),
        ("MATH", False, False),
    ],
)
def test_sdpa_kernel_selects_the_form(backend, loops, is_one_op, fresh_dynamo):
    def attend(*inputs):
        with sdpa_kernel(getattr(SDPBackend, backend)):
            return F.scaled_dot_product_attention(*inputs, enable_gqa=True)

    def reference(*inputs):
        return F.scaled_dot_product_attention(*inputs, enable_gqa=True)

    inputs = operands(5, 7, heads=4)
    assert ("stablehlo.while" in Recording(attend, *(each.detach() for each in inputs)).stablehlo) == loops
    assert ("ScaledDotProduct" in attend(*moved(inputs)).grad_fn.name()) == is_one_op
    assert_matches(compiled(attend), reference, inputs)
    assert_matches(attend, reference, [*inputs, torch.randn(5, 7, requires_grad=True)])


@pytest.mark.parametrize("name", masks())
def test_masks(name):
    assert_matches(F.scaled_dot_product_attention, masked_reference, [*operands(), masks()[name]])


def test_padded_lengths_and_batches():
    def attend(*inputs):
        return F.scaled_dot_product_attention(*inputs, is_causal=len(inputs) == 3)

    for inputs in (operands(), [*operands(), masks()["whole rows"]]):
        assert_matches(attend, attend, inputs, on_device=[padded(each, (each.dim() - 2,)) for each in inputs])


def test_bfloat16():
    attend = F.scaled_dot_product_attention
    assert_matches(attend, attend, operands(dtype=torch.bfloat16), tolerance=2e-2)


def test_dropout_draws_what_the_whole_would():
    inputs = operands()
    torch.tpu.manual_seed(5)
    kept = torch.native_dropout(torch.ones(2, 2, QUERIES, KEYS, device="tpu"), 0.25, True)[0].cpu()
    torch.tpu.manual_seed(5)
    assert_matches(
        lambda *each: F.scaled_dot_product_attention(*each, dropout_p=0.25),
        lambda query, key, value: (torch.softmax(query @ key.mT / math.sqrt(8), -1) * kept) @ value,
        inputs,
    )


@pytest.mark.parametrize(
    ("window", "is_causal", "compiles"),
    [(None, True, False), (None, False, False), (0, False, False), (21, True, True)],
)
def test_splash(window, is_causal, compiles, fresh_dynamo):
    def attend(*inputs):
        blocks = {"block_q": 16, "block_kv": 8, "block_q_dkv": 1, "block_kv_dkv": 32}
        return torch.tpu.ops.splash_sdpa(
            *inputs, is_causal=is_causal, local_window_size=window, enable_gqa=True, **blocks
        )

    assert_matches(
        compiled(attend) if compiles else attend,
        splash_reference(50, 50 if is_causal and window is None else window),
        operands(50, 50, heads=4),
    )


def test_splash_refuses_what_makes_no_sense():
    query, key, value = moved(operands(4, 4, heads=3))
    for name, setting in [("block_kv_compute", 64), ("use_fused_bwd_kernel", False), ("k_layout", "SEQ_MINOR")]:
        with pytest.warns(UserWarning, match=f"{name}.* has no effect"):
            tuned = torch.tpu.ops.splash_sdpa(query, query, query, **{name: setting})
        assert tuned.equal(torch.tpu.ops.splash_sdpa(query, query, query))
    for message, inputs, options in [
        ("enable_gqa=True", (query, key, value), {}),
        ("do not fit together", (query, key, value), {"enable_gqa": True}),
        ("at least 0", (key, key, value), {"local_window_size": -1}),
        ("positive int", (key, key, value), {"block_q": 0}),
        ("each layout must be", (key, key, value), {"q_layout": "rows"}),
    ]:
        with pytest.raises(ValueError, match=message):
            torch.tpu.ops.splash_sdpa(*inputs, **options)


def test_memory_is_linear_in_the_length():
    code = """
        import resource, sys, torch
        def attend(length):
            inputs = [torch.ones(1, 2, length, 16).to("tpu").requires_grad_() for _ in range(3)]
            torch.nn.functional.scaled_dot_product_attention(*inputs, is_causal=True).sum().backward()
            torch.tpu.synchronize()
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
        print(attend(1536), attend(8192))
    """
    short, long = map(int, run_python(code).stdout.split())
    one_matrix_of_scores = 2 * 8192**2 * 4
    assert long - short < one_matrix_of_scores / 8


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("settings", [{}, {"is_causal": True}, {"attn_mask": torch.randn(16, 16)}])
def test_the_weights_of_huge_scores_sum_to_one(dtype, settings, mode):
    torch.manual_seed(0)
    sizes = torch.tensor([1e1, 1e2, 1e3, 1e4, 1e6])[:, None, None, None]
    query, key = ((torch.randn(5, 2, 16, 32) * sizes).to("tpu", dtype) for _ in range(2))
    value = torch.ones_like(query, requires_grad=True)
    settings = {name: each.to("tpu", dtype) if torch.is_tensor(each) else each for name, each in settings.items()}
    output = F.scaled_dot_product_attention(query, key, value, **settings)
    assert_same(output, torch.ones_like(output))
    (gradient,) = torch.autograd.grad(output.sum(), value)
    assert_same(gradient.float().sum(2).to(dtype), torch.full((5, 2, 32), 16, dtype=dtype))


@for_each_target("v5e-1")
def test_a_long_context_takes_little_memory(target):
    def step(*inputs):
        return torch.autograd.grad(F.scaled_dot_product_attention(*inputs, is_causal=True).sum(), inputs)

    inputs = [torch.empty(1, 8, 32768, 128, dtype=torch.bfloat16, device="meta", requires_grad=True) for _ in range(3)]
    assert torch.tpu.offline.compile(step, inputs, target).temporary_bytes < 1e9


def test_the_flop_counter_sees_the_products():
    query, key, value = (
        torch.ones(shape, device="tpu", requires_grad=True) for shape in ((2, 4, 5, 8), (2, 2, 7, 8), (2, 2, 7, 16))
    )
    scores = 2 * 4 * 5 * 7
    with FlopCounterMode(display=False) as counter:
        result = torch.nn.functional.scaled_dot_product_attention(query, key, value, enable_gqa=True)
        assert counter.get_total_flops() == 2 * scores * (8 + 16)
        result.sum().backward()
    # The backward pass has two products for each of the forward's, and makes the scores again.
    assert counter.get_total_flops() == 2 * scores * (3 * (8 + 16) + 8)
