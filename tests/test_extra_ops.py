"""torch.tpu.ops. Its attention is in test_attention.py, and its collectives in tests/ranks."""

import pytest
import torch
import torch.nn.functional as F
from torch.tpu import ops

from systolic.recording import Recording
from tests.support import assert_one_native_call, assert_same, compiled, moved, run_python

SIZES = [3, 0, 20, 1]


def grouped(lhs, rhs):
    parts = lhs.split([*SIZES, len(lhs) - sum(SIZES)])
    return torch.cat([part @ matrix for part, matrix in zip(parts, [*rhs, 0 * rhs[0]], strict=True)])


def twice_differentiated(function, inputs):
    output = function(*inputs)
    first = torch.autograd.grad(output.square().sum(), inputs, create_graph=True)
    return output, first, torch.autograd.grad(sum(each.square().sum() for each in first), inputs)


def test_ragged_dot_and_its_gradients(mode):
    torch.manual_seed(0)
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((26, 5), (4, 5, 3))]
    sizes = torch.tensor(SIZES).to("tpu")
    actual = twice_differentiated(lambda lhs, rhs: ops.ragged_dot(lhs, rhs, sizes), moved(inputs))
    assert_same(actual, twice_differentiated(grouped, inputs))


def test_ragged_dot_promotes_fills_out_and_compiles(fresh_dynamo):
    lhs, rhs = torch.arange(48).view(24, 2), torch.ones(4, 2, 3, dtype=torch.bfloat16)
    inputs, out = (
        moved((lhs, rhs, torch.tensor(SIZES, dtype=torch.int32))),
        torch.empty(0, dtype=rhs.dtype, device="tpu"),
    )
    assert ops.ragged_dot(*inputs, out=out) is out
    assert_same(out, grouped(lhs.to(rhs), rhs))
    assert_same(ops.ragged_dot(inputs[0], inputs[1].long(), inputs[2]), grouped(lhs, rhs.long()))
    function = compiled(lambda *each: ops.ragged_dot(*each) + 0)
    function(*inputs)
    assert_same(assert_one_native_call(function, *inputs), out)


@pytest.mark.parametrize(
    ("sizes", "message"),
    [([1, -1], "is negative"), ([3, 3], "past the end"), ([1.0, 1.0], "must be integers"), ([1], "numbers of groups")],
)
def test_ragged_dot_refuses_bad_sizes(sizes, message):
    with pytest.raises(RuntimeError, match=message):
        ops.ragged_dot(*moved((torch.ones(4, 2), torch.ones(2, 2, 2), torch.tensor(sizes)))).cpu()


@pytest.mark.parametrize("dims", [1, 2, 3])
def test_max_pooling(dims):
    x = torch.randn(2, 3, *[7] * dims, requires_grad=True)
    window = ([3] * dims, [2] * dims, [1] * dims, [1] * dims, True)
    expected = getattr(F, f"max_pool{dims}d")(x, *window)
    grad = torch.randn_like(expected)
    actual = getattr(ops, f"max_pool{dims}d")(moved(x), *window)
    assert not actual.requires_grad
    assert_same(actual, expected)
    assert_same(
        getattr(ops, f"max_pool{dims}d_backward")(*moved((grad, x)), *window), *torch.autograd.grad(expected, x, grad)
    )
    with pytest.raises(ValueError, match=f"each have {dims} entries"):
        getattr(ops, f"max_pool{dims}d")(moved(x), [3] * 4, *window[1:])


def test_the_barrier_keeps_values_strides_and_gradients(fresh_dynamo):
    x, y = torch.randn(3, 4).t().to("tpu").requires_grad_(), torch.arange(3).to("tpu")
    for barrier in (ops.optimization_barrier, compiled(ops.optimization_barrier)):
        outputs = barrier([x, y])
        assert_same(outputs, [x, y])
        assert outputs[0].stride() == x.stride()
        assert_same(torch.autograd.grad(outputs[0].square().sum(), x)[0], 2 * x)
    assert "optimization_barrier" in Recording(lambda each: ops.optimization_barrier([each]), y).stablehlo


def test_jagged_padding():
    values, offsets = torch.randn(5, 3), torch.tensor([0, 2, 5])
    aligned = ops.align_jagged_to_multiple(torch.nested.nested_tensor_from_jagged(*moved((values, offsets))), 4, 7.0)
    assert_same((aligned.values(), aligned.offsets()), (F.pad(values, (0, 0, 0, 3), value=7), offsets))
    for count in (None, 5):
        assert_same(ops.strip_jagged_padding(aligned, count).values(), values)
    with pytest.raises(TypeError, match="jagged"):
        ops.align_jagged_to_multiple(values)


def test_the_module_is_loaded_at_its_first_use_even_in_a_compiled_function():
    code = """
        import sys, torch
        assert "systolic.tpu.ops" not in sys.modules
        function = torch.compile(lambda x: torch.tpu.ops.optimization_barrier([x])[0] + 1, fullgraph=True)
        assert function(torch.ones(1, device="tpu")).item() == 2
    """
    run_python(code)
