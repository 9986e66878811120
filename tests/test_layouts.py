"""Weights and activations take the order of dimensions that their programs want, and nothing else changes."""

import copy
import gc
import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support import assert_same, counted, programs_in

pytestmark = pytest.mark.usefixtures("fresh_dynamo")
ROW_MAJOR, TRANSPOSED, CHANNELS_LAST, KERNEL = (0, 1), (1, 0), (0, 2, 3, 1), (2, 3, 1, 0)


def order_of(tensor):
    """From the outermost dimension to the innermost."""
    torch.tpu.synchronize()
    return tuple(torch.tpu.get_device_layout_if_materialized(tensor)[0][::-1])


def loaded():
    with torch.device("meta"):
        layer = nn.Linear(136, 128)
    layer.load_state_dict(nn.Linear(136, 128).to("tpu").state_dict(), assign=True)
    return layer


@pytest.mark.parametrize("compiles", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize(
    "make", [lambda: nn.Linear(136, 128).to("tpu"), lambda: nn.Linear(136, 128, device="tpu"), loaded]
)
def test_a_frozen_weight_moves_once_and_keeps_no_copy(mode, make, compiles):
    layer, x = make().requires_grad_(False), torch.randn(4, 136).to("tpu")
    on_host, run = copy.deepcopy(layer).cpu(), torch.compile(layer) if compiles else layer
    gc.collect()
    torch.tpu.synchronize()
    before = torch.tpu.memory_allocated()
    with torch.tpu.explain() as report:
        assert_same(run(x), on_host(x.cpu()))
    assert order_of(layer.weight) == TRANSPOSED
    assert torch.tpu.memory_allocated() == before
    (product,) = [text for text in programs_in(report) if "dot_general" in text]
    assert "transpose" not in product
    with counted() as growth:
        run(x).cpu()
    assert (growth["launches"], growth["programs"]) == (1, 0)

    assert layer.weight.stride() == (136, 1)
    file = io.BytesIO()
    torch.save(layer.state_dict(), file)
    file.seek(0)
    assert_same(torch.load(file, map_location="cpu"), on_host.state_dict(), rtol=0, atol=0)
    assert_same(layer.weight.view(-1)[5:200:7], on_host.weight.view(-1)[5:200:7], rtol=0, atol=0)


def make_network():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(3, 40, 3, padding=1),
        nn.BatchNorm2d(40),
        nn.Tanh(),
        nn.Conv2d(40, 48, 3, stride=2),
        nn.Tanh(),
        nn.Flatten(),
        nn.Linear(48 * 3 * 4, 32),
    )


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("compiles", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("optimizer_type", [torch.optim.SGD, torch.optim.Adam])
def test_trained_weights_keep_their_order_and_their_programs(mode, optimizer_type, compiles, memory_format):
    def train(device):
        model = make_network().to(device, memory_format=memory_format)
        forward = torch.compile(model) if compiles and device == "tpu" else model
        options = {"momentum": 0.9} if optimizer_type is torch.optim.SGD else {"eps": 1e-3}
        optimizer = optimizer_type(model.parameters(), 1e-2, **options)
        for _ in range(3):
            with counted() as growth:
                forward(torch.randn(4, 3, 7, 9).to(device, memory_format=memory_format)).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
        return model, optimizer, growth

    (model, optimizer, growth), (expected, reference, _) = train("tpu"), train("cpu")
    assert growth["programs"] == 0
    assert (order_of(model[3].weight), order_of(model[6].weight)) == (KERNEL, TRANSPOSED)
    assert_same(model.state_dict(), expected.state_dict(), rtol=1e-3, atol=1e-4, check_stride=True)
    assert_same(optimizer.state_dict()["state"], reference.state_dict()["state"], rtol=1e-3, atol=1e-4)


def test_an_optimizers_state_follows_its_weight_into_a_graph():
    layer, x = nn.Linear(136, 128).to("tpu"), torch.ones(4, 136, device="tpu")
    optimizer, graph = torch.optim.Adam(layer.parameters(), capturable=True), torch.tpu.TPUGraph()

    def step():
        layer(x).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    step()
    with torch.tpu.graph(graph):
        step()
    graph.replay()
    assert order_of(optimizer.state[layer.weight]["exp_avg"]) == TRANSPOSED


def test_activations_stay_channels_last_between_programs(mode):
    layers, image = make_network()[:3], torch.randn(2, 3, 5, 6)
    expected = layers(image)
    result = layers.to("tpu")(image.to("tpu"))
    assert order_of(result) == CHANNELS_LAST
    assert_same(result, expected, check_stride=True, rtol=1e-4, atol=1e-5)
    assert_same(result.to("cpu", non_blocking=True), (torch.tpu.synchronize(), expected)[1], rtol=1e-4, atol=1e-5)


def test_padded_activations_are_channels_last_too(mode):
    convolution = nn.Conv2d(3, 5, 3)
    on_device = copy.deepcopy(convolution).to("tpu")
    for width in (9, 11, 14):
        image = torch.randn(2, 3, 6, width)
        torch._dynamo.mark_dynamic(image, 3)
        result = on_device(image.to("tpu"))
        assert order_of(result) == CHANNELS_LAST
        assert_same(result, convolution(image))
        assert_same(result.flatten(2).relu(), convolution(image).flatten(2).relu())


@pytest.mark.parametrize("looks_up_first", [True, False])
def test_a_table_that_is_looked_up_stays_row_major(looks_up_first):
    head, tokens = nn.Linear(64, 256).to("tpu"), torch.tensor([3, 200], device="tpu")
    expected = head.weight.cpu()
    uses = [lambda: F.embedding(tokens, head.weight), lambda: head(torch.ones(2, 64, device="tpu"))]
    for use in 2 * uses[:: 1 if looks_up_first else -1]:
        use()
    assert order_of(head.weight) == ROW_MAJOR
    assert_same(head.weight, expected, rtol=0, atol=0)


def test_a_plain_tensor_moves_only_once_it_has_lasted():
    matrix, x = torch.randn(256, 256).to("tpu"), torch.randn(2, 256).to("tpu")
    first = F.linear(x, matrix)
    assert order_of(matrix) == ROW_MAJOR
    for _ in range(70):
        last = F.linear(x, matrix)
    assert order_of(matrix) == TRANSPOSED
    assert_same(last, first, rtol=1e-4, atol=1e-4)


def test_a_weight_that_each_step_replaces_stops_moving():
    layer, x = nn.Linear(136, 128).to("tpu").requires_grad_(False), torch.ones(2, 136, device="tpu")
    for _ in range(5):
        layer.weight.copy_(torch.randn(128, 136))
        with counted() as growth:
            layer(x)
    assert growth["launches"] == 1


def test_the_users_own_layout_stands():
    with torch.tpu.LayoutContext(torch.tpu.TpuLayout([1, 0])):
        layer = nn.Linear(136, 128).to("tpu")
    layer(torch.ones(2, 136, device="tpu"))
    assert order_of(layer.weight) == ROW_MAJOR
