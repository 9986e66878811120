"""What a comparison of results cannot show about indexing: reads from the device, compiles, and bad indices."""

import pytest
import torch
import torch.nn.functional as F

from systolic import testing
from tests.support import counted


def tensor(values):
    return torch.tensor(values, device="tpu")


def assign(x, index, values):
    x[index] = values
    return x


@pytest.mark.parametrize(
    ("reads", "function"),
    [
        (0, lambda x: assign(x, x > 4, 0.5)),
        (0, lambda x: assign(x, x[:, 0] > 0, x[0].clone())),
        (0, lambda x: assign(x, x > 8, x[0, :3].clone())),
        (0, lambda x: assign(x, x[0, :2].long(), 7)),
        (0, lambda x: x[:, x[0].long()]),
        (0, lambda x: x.masked_scatter(x > 4, -x)),
        (0, lambda x: x.repeat_interleave(x[0, :3].long(), 0, output_size=3)),
        (1, lambda x: x.repeat_interleave(x[0, :3].long(), 0)),
        (1, lambda x: x[x > 4]),
        (1, lambda x: x[x[:, 0] > 0, x[0] > 1]),
        (1, lambda x: x.nonzero()),
        (1, lambda x: x.clamp(3, 8).unique()),
        (1, lambda x: x[1].long().bincount()),
    ],
)
def test_only_a_size_that_depends_on_data_is_read(mode, reads, function):
    x = torch.arange(12.0).view(3, 4)
    on_device = x.to("tpu")
    with counted() as growth:
        result = function(on_device)
    assert growth["host_reads"] == reads
    torch.testing.assert_close(result.cpu(), function(x))


def test_a_count_that_varies_stops_compiling(mode):
    testing.forget_programs()
    x = torch.arange(240.0).view(60, 4)
    on_device = x.to("tpu")

    def select(x, count):
        rows = (x[:, 0] < 4 * count).nonzero()[:, 0]
        return x.index_add(0, rows, x[x[:, 0] < 4 * count])

    def check(counts):
        for count in counts:
            torch.testing.assert_close(select(on_device, count).cpu(), select(x, count))

    check([5, 9, 17, 30])
    with counted() as growth:
        check(range(31, 60, 3))
    assert growth["compiles"] == growth["padding_faults"] == 0


@pytest.mark.parametrize(
    ("error", "function"),
    [
        (IndexError, lambda x: x[tensor([0, 3])]),
        (IndexError, lambda x: x[:, tensor([-5])]),
        (IndexError, lambda x: x[tensor([2**32])]),
        (IndexError, lambda x: x[x[:, 0] >= 0, x[0] > 1]),
        (IndexError, lambda x: assign(x, tensor([3]), 1)),
        (IndexError, lambda x: x.take(tensor([12]))),
        (IndexError, lambda x: x.index_fill(1, tensor([4]), 0)),
        (RuntimeError, lambda x: assign(x, x > 4, x[0].clone())),
        (RuntimeError, lambda x: x.gather(1, tensor([[-1]]))),
        (RuntimeError, lambda x: x.scatter(0, tensor([[3]]), 1)),
        (RuntimeError, lambda x: x.masked_scatter(x > 4, x[0])),
        (RuntimeError, lambda x: x.repeat_interleave(tensor([1, -1, 2]), 0)),
        (RuntimeError, lambda x: x.repeat_interleave(tensor([1, 1, 2]), 0, output_size=3)),
        (RuntimeError, lambda x: tensor([1, -1]).bincount()),
        (RuntimeError, lambda x: F.embedding_bag(tensor([0, 3]), x, tensor([0]))),
        (RuntimeError, lambda x: F.embedding_bag(tensor([0, 1]), x, tensor([1]))),
    ],
)
def test_a_bad_index_raises_by_the_next_read(mode, error, function):
    with pytest.raises(error):
        function(torch.arange(12.0, device="tpu").view(3, 4)).cpu()
    assert tensor([4, 5])[tensor([-1])].item() == 5


def test_histc_counts_integers():
    experts = torch.tensor([0, 7, 3, 3, 8, 7, 7], dtype=torch.int32)
    counts = experts.to("tpu").histc(8, 0, 7).cpu()
    torch.testing.assert_close(counts, experts.float().histc(8, 0, 7).int())
