"""Which tensors are one, share memory or share a version counter: autograd's results depend on all three."""

import itertools

import pytest
import torch

from systolic.recording import Recording
from tests.support import assert_same

pytestmark = pytest.mark.usefixtures("fresh_dynamo")


def on_both(scenario):
    """What it returns when compiled for the device, and with aot_eager on the CPU."""
    outcomes = []
    for device, backend in (("tpu", "tpu"), ("cpu", "aot_eager")):
        torch.compiler.reset()
        outcomes.append(scenario(device, lambda function, backend=backend: torch.compile(function, backend=backend)))
    return outcomes


def leaves(device, count):
    return [torch.full((2, 2), 1.0 + i).to(device).requires_grad_() for i in range(count)]


@pytest.mark.parametrize(
    "loss",
    [
        lambda a, b, c: ((a + b + c) ** 2).sum(),
        lambda a, b, c: ((a + b) * c).sum(),
        # A step that needs data splits the graph into several recordings.
        lambda a, b, c: ((a + b)[c > 0] ** 2).sum() + c.sum(),
    ],
)
def test_one_gradient_for_two_weights_accumulates_in_each(loss):
    def scenario(device, compile_it):
        weights, function = leaves(device, 3), compile_it(loss)
        for _ in range(3):
            function(*weights).backward()
        return [weight.grad for weight in weights]

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        actual, expected = on_both(scenario)
    assert_same(actual, expected)
    assert len({grad.data_ptr() for grad in actual}) == 3


def test_a_gradient_that_is_passed_through_is_not_the_callers_tensor():
    def scenario(device, compile_it):
        (weight,), seed = leaves(device, 1), torch.ones(2, 2).to(device)
        for _ in range(3):
            compile_it(lambda x: x + 1)(weight).backward(seed)
        return weight.grad, seed

    assert_same(*on_both(scenario))


@pytest.mark.parametrize(
    ("function", "overwritten"),
    [
        (lambda w, x: w.exp(), "output"),
        (lambda w, x: (x @ w).tanh(), "output"),
        (lambda w, x: (w * x).sum(), "argument"),
        (lambda w, x: (x.t() @ w).sum(), "argument"),
        (lambda w, x: (x[0] * w).sum(), "argument"),
    ],
)
def test_overwriting_a_saved_tensor_raises(function, overwritten):
    def scenario(device, compile_it):
        (weight,), x = leaves(device, 1), torch.ones(2, 2).to(device)
        y = compile_it(function)(weight, x)
        (y if overwritten == "output" else x).add_(10)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()

    on_both(scenario)


def update(x, y):
    x.mul_(2)
    return y + x


def views(x, y):
    z = x + y
    return z, z, z.t(), z[0], x, y[1]


@pytest.mark.parametrize("context", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("function", [update, views])
def test_identities_memory_and_versions_are_those_of_aot_eager(function, context):
    def scenario(device, compile_it):
        inputs = [torch.ones(2, 2).to(device) for _ in range(2)]
        with context():
            outputs = compile_it(function)(*inputs)
            tensors = [*inputs, *(outputs if isinstance(outputs, tuple) else [outputs])]
            tensors[2].add_(1)
            inputs[1].add_(1)
        pairs = list(itertools.combinations(tensors, 2))
        return (
            [x is y for x, y in pairs],
            [x.untyped_storage().data_ptr() == y.untyped_storage().data_ptr() for x, y in pairs],
            [None if each.is_inference() else each._version for each in tensors],
            [each.tolist() for each in tensors],
        )

    actual, expected = on_both(scenario)
    assert actual == expected


@pytest.mark.parametrize(
    "function",
    [lambda x: (y := x.relu(), y.flatten()), lambda x: ((y := x.relu()).t(), y)],
)
def test_a_gradient_that_is_written_into_one_output_reaches_its_aliases(function):
    def scenario(device, compile_it):
        (weight,) = leaves(device, 1)
        base, view = sorted(compile_it(function)(torch.ones(2, 2).to(device)), key=lambda x: x._is_view())
        base.add_(weight)
        assert view.requires_grad
        return view.detach()

    assert_same(*on_both(scenario))


def test_a_recording_counts_its_changes():
    x, y = torch.ones(2, device="tpu"), torch.ones(2, device="tpu")
    before = x._version, y._version
    Recording(update, x, y)(x, y)
    assert (x._version, y._version) == (before[0] + 1, before[1])


def test_every_foreach_op_counts_its_changes_as_the_cpu_does():
    def versions(op, device):
        first, second, other = tensors = [torch.full((2, 2), 0.5).to(device, copy=True) for _ in range(3)]
        values = {"List[Tensor]": [other[0]] * 3, "number": 2, "List[number]": [2] * 3, "Tensor": torch.tensor(2.0)}
        rest = [each for each in op._schema.arguments[1:] if not each.has_default_value()]
        given = [torch.ones(3) if (x.name, str(x.type)) == ("scalars", "Tensor") else values[str(x.type)] for x in rest]
        before = [each._version for each in tensors]
        op([first[0], second[0], first[1]], *given)
        return [each._version - old for each, old in zip(tensors, before, strict=True)]

    names = [name.removeprefix("aten::").partition(".") for name in torch._C._dispatch_get_all_op_names()]
    ops = [
        getattr(getattr(torch.ops.aten, name), overload or "default")
        for name, _, overload in names
        if name.startswith("_foreach_") and name.endswith("_")
    ]
    assert len(ops) > 50
    assert [op for op in ops if not versions(op, "tpu") == versions(op, "cpu") == [2, 1, 0]] == []


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.AdamW])
def test_backward_after_a_step_raises(optimizer, mode):
    (weight,) = leaves("tpu", 1)
    weight.grad, loss = torch.ones_like(weight), (weight * weight).sum()
    optimizer([weight], 0.25).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("op", [torch.add, torch.mul, torch.minimum, torch.eq])
@pytest.mark.parametrize("device", ["cpu", "tpu"])
def test_an_out_that_is_an_operand_is_not_resized(op, device):
    row = torch.ones(1, 6, device=device)
    with pytest.raises(RuntimeError, match="doesn't match the broadcast shape"):
        op(row, torch.zeros(4, 6, device=device), out=row)
    assert_same(row, torch.ones(1, 6))
