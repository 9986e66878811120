"""Nested tensors of both layouts: results equal the CPU's, and new lengths are no new programs."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support import assert_same, compiled, counted

pytestmark = [
    pytest.mark.usefixtures("fresh_history"),
    pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors"),
]


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def jagged(values, lengths):
    offsets = torch.tensor([0, *lengths]).cumsum(0).to(values.device)
    return torch.nested.nested_tensor_from_jagged(values, offsets)


def check_attention(query_lengths, key_lengths=None, key_heads=2, **options):
    """Against dense attention over each sequence, since the CPU's jagged form takes no options."""
    lengths = [query_lengths, *[key_lengths or query_lengths] * 2]
    given = [random(sum(lengths[i]), key_heads if i else 2, 4, seed=i).requires_grad_() for i in range(3)]
    sequences = zip(*(x.transpose(0, 1).split(each, 1) for x, each in zip(given, lengths, strict=True)), strict=True)
    expected = torch.cat([F.scaled_dot_product_attention(*each, **options) for each in sequences], 1).transpose(0, 1)
    values = [x.detach().to("tpu").requires_grad_() for x in given]
    query, key = jagged(values[0], query_lengths), jagged(values[1], lengths[1])
    offsets = (key if key_lengths else query).offsets()
    operands = query, *(torch.nested.nested_tensor_from_jagged(x, offsets) for x in values[1:])
    actual = F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in operands), **options).transpose(1, 2)
    assert actual.shape == query.shape
    assert_same(actual.values(), expected)
    assert_same(*(torch.autograd.grad(y.sin().sum(), x) for y, x in [(actual.values(), values), (expected, given)]))


@pytest.mark.parametrize("key_lengths", [None, [2, 5, 3, 0]])
@pytest.mark.parametrize("options", [{}, {"is_causal": True, "scale": 0.3, "enable_gqa": True, "key_heads": 1}])
def test_jagged_attention(key_lengths, options):
    check_attention([3, 0, 1, 4], key_lengths, **options)


@pytest.mark.slow
def test_jagged_attention_stops_compiling(mode):
    for lengths in ([3, 2, 4], [7, 1, 5], [2, 9, 6], [6, 6, 3]):
        check_attention(lengths)
    with counted() as growth:
        for lengths in ([11, 2, 8], [1, 20, 5], [13, 13, 13], [5, 0, 17]):
            check_attention(lengths)
    assert (growth["programs"], growth["fallbacks"]) == (0, 0)


def test_batches_of_tensors_that_are_on_the_device_stop_compiling():
    def total(lengths):
        pieces = [torch.ones(length, 4).to("tpu") for length in lengths]
        return torch.nested.nested_tensor(pieces, layout=torch.jagged).sin().values().sum().item()

    with torch.tpu.set_eager_mode(torch.tpu.EagerMode.DEFER_AND_FUSE):
        for first in range(2, 26, 3):
            total(range(first, first + 3))
        with counted() as growth:
            for lengths in ([2, 20, 3], [9, 2, 4], [3, 4, 2], [17, 3, 30]):
                assert total(lengths) == pytest.approx(4 * sum(lengths) * math.sin(1))
    assert growth["programs"] == 0


def test_a_sequence_sees_nothing_of_the_others():
    dense = random(2, 5, 2, 4)
    dense[0], dense[1, 0], dense[1, 4] = torch.nan, torch.inf, torch.nan
    starts, lengths = torch.tensor([0, 1]).to("tpu"), torch.tensor([4, 3]).to("tpu")
    x = torch.nested.narrow(dense.to("tpu"), 1, starts, lengths, layout=torch.jagged).transpose(1, 2)
    own = dense[1, 1:4].transpose(0, 1)
    assert_same(F.scaled_dot_product_attention(x, x, x).unbind()[1], F.scaled_dot_product_attention(own, own, own))


def test_keys_and_values_may_have_offsets_of_their_own():
    def attend(device, value_lengths):
        operands = (jagged(random(5, 2, 4).to(device), each) for each in ([2, 3], [4, 1], value_lengths))
        return F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in operands)).values()

    assert_same(attend("tpu", [4, 1]), attend("cpu", [4, 1]))
    with pytest.raises(RuntimeError, match="the same lengths"):
        attend("tpu", [1, 4])


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.norm, self.project, self.out = nn.LayerNorm(8), nn.Linear(8, 24), nn.Linear(8, 8)

    def forward(self, x):
        heads = (each.unflatten(-1, (2, 4)).transpose(1, 2) for each in self.project(self.norm(x)).chunk(3, -1))
        return x + F.gelu(self.out(F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(-2)))


@pytest.mark.parametrize(
    "wrap", [lambda block: block, pytest.param(compiled, marks=pytest.mark.slow)], ids=["eager", "compiled"]
)
def test_a_jagged_block_trains(wrap, fresh_dynamo):
    rows, expected, actual = [random(n, 8, seed=n) for n in (3, 1, 4)], Block(), Block().to("tpu")
    torch.cat([expected(row[None])[0] for row in rows]).square().sum().backward()
    wrap(actual)(torch.nested.nested_tensor(rows, layout=torch.jagged).to("tpu")).values().square().sum().backward()
    assert_same(*([each.grad for each in block.parameters()] for block in (actual, expected)), rtol=1e-4, atol=1e-4)


def test_a_compiled_graph_takes_a_jagged_tensor_that_knows_no_lengths(fresh_dynamo):
    sine = torch.compile(lambda x: x.sin(), fullgraph=True)
    for lengths in ([3, 1, 4], [2, 7, 1]):
        result = sine(x := jagged(random(sum(lengths), 4).to("tpu"), lengths))
        assert result.shape == x.shape
        assert_same(result.values(), random(sum(lengths), 4).sin())


def test_a_max_seqlen_that_is_too_small_is_an_error():
    values, offsets = random(8, 2, 4).to("tpu"), torch.tensor([0, 3, 4, 8], device="tpu")
    x = torch.nested.nested_tensor_from_jagged(values, offsets, max_seqlen=2).transpose(1, 2)
    with pytest.raises(RuntimeError, match="longer than its nested tensor's max_seqlen"):
        F.scaled_dot_product_attention(x, x, x).values().cpu()
    assert_same(values, random(8, 2, 4))


def strided(device, lengths=(3, 1, 4), **options):
    return torch.nested.nested_tensor([random(n, 4, seed=n) for n in lengths], device=device, **options)


def heads(x):
    return x.view(3, -1, 2, 2).transpose(1, 2).contiguous()


OPS = {
    "moving": lambda x: [x.cpu().to(x.device), x.double(), x.clone(), x[2], torch.empty_like(x).copy_(x)],
    "padding": lambda x: [x.to_padded_tensor(2), x.transpose(1, 2).contiguous().to_padded_tensor(-1, (4, 5, 6))],
    "pointwise": lambda x: [x + x, x * 2, x / 3, x - x.tanh(), x.abs().sqrt(), x.masked_fill(x > 0, 3), F.gelu(x)],
    "in place": lambda x: [x.clone().relu_(), x.clone().mul_(x), x.clone().add_(1), torch.zeros_like(x)],
    "views": lambda x: [x.transpose(1, 2).contiguous(), x.chunk(2, -1)[1].contiguous(), torch.cat([x, x])],
    "layers": lambda x: [
        x.softmax(1),
        x.softmax(-1),
        x @ x.transpose(1, 2),
        F.scaled_dot_product_attention(*[heads(x)] * 3),
    ],
}


@pytest.mark.parametrize("name", OPS)
def test_strided_ops(name):
    for actual, expected in zip(OPS[name](strided("tpu")), OPS[name](strided("cpu")), strict=True):
        assert (actual.device.type, actual.is_nested) == ("tpu", expected.is_nested)
        assert_same(actual.cpu().unbind(), expected.unbind())


@pytest.mark.slow
def test_strided_gradients():
    def run(device):
        torch.manual_seed(0)
        layers = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.SiLU()).to(device)
        rows = [random(n, 4, seed=n).to(device).requires_grad_() for n in (3, 1, 4)]
        y = heads(layers(torch.nested.as_nested_tensor(rows)))
        loss = F.scaled_dot_product_attention(y, y, y).to_padded_tensor(0).sin().sum()
        return torch.autograd.grad(loss, [*rows, *layers.parameters()])

    assert_same(run("tpu"), run("cpu"))


def test_strided_ops_stop_compiling():
    def run(*batches):
        for lengths in batches:
            x = strided("cpu", lengths)
            assert_same(*((each.relu() * each).to_padded_tensor(0) for each in (x.to("tpu"), x)))

    run((3, 2, 4), (7, 1, 5), (2, 9, 6), (6, 6, 3))
    with counted() as growth:
        run((11, 2, 8), (1, 20, 5), (5, 0, 17))
    assert growth["programs"] == 0


def test_what_is_missing_says_so_briefly():
    with pytest.raises(NotImplementedError, match=r"^aten::cumsum .* nested .*to_padded_tensor\(\)` first$"):
        strided("tpu").cumsum(1)
    with pytest.raises(RuntimeError, match="Truncation is not supported"):
        strided("tpu").to_padded_tensor(0, (3, 2, 4))
