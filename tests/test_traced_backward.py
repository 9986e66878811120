"""A backward pass within a compiled function gives eager mode's gradients, or an error."""

import pytest
import torch
from torch._dynamo.exc import Unsupported

from tests.support import assert_same


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


def step(layer, x):
    layer(x).sin().sum().backward()


def layer_and_input(device="tpu"):
    torch.manual_seed(0)
    return torch.nn.Linear(3, 2).to(device), torch.randn(4, 3).to(device)


def test_fullgraph_traces_it_on_the_device_alone():
    (layer, x), (expected, on_cpu) = layer_and_input(), layer_and_input("cpu")
    whole = torch.compile(step, fullgraph=True)
    for _ in range(3):
        whole(layer, x)
        step(expected, on_cpu)
    assert_same(layer.weight.grad, expected.weight.grad)
    slope = torch.compile(lambda x: torch.autograd.grad(x.sin().sum(), x)[0], fullgraph=True)
    assert_same(slope(x.requires_grad_()), on_cpu.cos())
    assert not torch._dynamo.config.trace_autograd_ops
    with pytest.raises(Unsupported, match="trace_autograd_ops"):
        whole(expected, on_cpu)


def hook_accumulator(tensor, hook):
    """As DDP does. The node lives only while something holds it."""
    node = torch.autograd.graph.get_gradient_edge(tensor).node
    return node, node.register_hook(hook)


@pytest.mark.parametrize(
    "register", [torch.Tensor.register_hook, torch.Tensor.register_post_accumulate_grad_hook, hook_accumulator]
)
def test_a_hook_that_comes_after_the_trace_is_never_dropped(register):
    (layer, x), seen = layer_and_input(), []
    whole = torch.compile(step, fullgraph=True)
    for _ in range(3):
        whole(layer, x)
    before = layer.bias.grad.cpu()
    _held = register(layer.bias, lambda *_: seen.append(1))
    with pytest.raises(Unsupported, match=r"bias.* has a gradient hook"):
        whole(layer, x)
    assert_same(layer.bias.grad, before)
    with torch._dynamo.config.patch(trace_autograd_ops=True):
        torch.compile(step)(layer, x)
    assert seen == [1]


def test_a_hook_that_the_function_registers_is_never_dropped():
    def hooked(x):
        x.register_hook(lambda grad: -grad)
        x.sum().backward()

    x = torch.ones(2, device="tpu", requires_grad=True)
    with pytest.raises(Unsupported, match="hook"):
        torch.compile(hooked, fullgraph=True)(x)


def test_gradients_never_stop_at_an_input_that_is_no_leaf():
    (layer, x), (expected, on_cpu) = layer_and_input(), layer_and_input("cpu")
    whole = torch.compile(step, fullgraph=True)
    whole(layer, x.requires_grad_())
    with pytest.raises(Unsupported, match="external grad_fn"):
        whole(layer, 2 * x)
    with pytest.raises(Unsupported, match="computed outside the function"):
        torch.compile(lambda loss: loss.backward(), fullgraph=True)(layer(x).sum())
    x.grad = None
    with torch._dynamo.config.patch(trace_autograd_ops=True):
        torch.compile(lambda loss: loss.backward())(layer(x).sum())
    expected(on_cpu.requires_grad_()).sum().backward()
    assert_same(x.grad, on_cpu.grad)
