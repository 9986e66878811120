"""Seeded random programs, run on the device and the CPU side by side.

A program mixes ops, views, writes through views, mode switches and reads, and is run for several lengths. Its values
are small whole numbers, so the results must be equal. For more seeds: python -m tests.test_random_programs FIRST LAST
"""

import contextlib
import random
import sys

import pytest
import torch
import torch.nn.functional as F

from systolic import testing
from tests.support import counted

STEPS = 24
MOST_ELEMENTS = 20_000

# A step takes a generator of choices and two tensors. It is called once for each device, with equal choices.


def any_dim(rng, x):
    return rng.randrange(-x.dim(), x.dim()) if x.dim() else 0


def fraction(rng, size):
    return int(rng.random() * size)


def slice_view(rng, x, _):
    dim = any_dim(rng, x)
    start = fraction(rng, x.size(dim))
    stop = start + 1 + fraction(rng, x.size(dim) - start)
    return x[(slice(None),) * (dim % x.dim()) + (slice(start, stop, rng.choice([1, 1, 2, 3])),)]


def select_view(rng, x, _):
    dim = any_dim(rng, x)
    return x.select(dim, fraction(rng, x.size(dim)))


def split_view(rng, x, _):
    dim = any_dim(rng, x)
    return x.unflatten(dim, (rng.choice([2, 3]), -1))


def strided_view(rng, x, _):
    sizes, strides = [rng.randint(1, 3) for _ in range(2)], [rng.randint(0, 7) for _ in range(2)]
    return x.as_strided(sizes, strides, rng.randint(0, 5))


def complex_view(rng, x, _):
    """The imaginary part of a conjugate, which has the negative bit set."""
    pairs = torch.view_as_complex(x.unflatten(-1, (-1, 2))).conj()
    return rng.choice([pairs.imag, pairs.real])


def set_view(rng, x, _):
    offset = rng.randint(0, 3)
    count = x.untyped_storage().nbytes() // x.element_size() - offset
    return x.new_empty(0).set_(
        x.untyped_storage(), offset, (count // 4, 2), rng.choice([(2, 1), (1, count // 4), (4, 2)])
    )


def resized(rng, x, _):
    """Shrinks or grows a copy. What it grows by is written, since the CPU leaves that undefined."""
    result = x.clone(memory_format=torch.contiguous_format).resize_(2, 1 + fraction(rng, x.numel()))
    result.view(-1)[x.numel() :] = 1
    return result


def in_channels_last(rng, x, _):
    return x.reshape(1, x.size(0), -1, 1).repeat(2, 1, 1, 2).contiguous(memory_format=torch.channels_last)


VIEWS = [
    complex_view,
    set_view,
    resized,
    in_channels_last,
    lambda rng, x, _: x._neg_view(),
    slice_view,
    slice_view,
    select_view,
    split_view,
    strided_view,
    lambda rng, x, _: x.permute(rng.sample(range(x.dim()), x.dim())),
    lambda rng, x, _: x.flatten(any_dim(rng, x) % max(x.dim() - 1, 1)),
    lambda rng, x, _: x.flatten(0, 1),
    lambda rng, x, _: x.unsqueeze(any_dim(rng, x)),
    lambda rng, x, _: x.expand(2, *x.shape),
    lambda rng, x, _: x.unfold(any_dim(rng, x), 2, rng.randint(1, 3)),
    lambda rng, x, _: x.diagonal(rng.randint(-1, 1)),
    lambda rng, x, _: x.data,
]
OPS = [
    lambda rng, x, y: x + y,
    lambda rng, x, _: x * rng.randint(-2, 2) + 1,
    lambda rng, x, _: torch.where(x > 0, x, -2 * x),
    lambda rng, x, _: x.sum(any_dim(rng, x), keepdim=rng.random() < 0.5),
    lambda rng, x, _: x.amax(any_dim(rng, x)),
    lambda rng, x, _: x.argmax(any_dim(rng, x)).float(),
    lambda rng, x, _: x.cumsum(any_dim(rng, x)),
    lambda rng, x, _: x.sort(dim=any_dim(rng, x), stable=True).indices.float(),
    lambda rng, x, _: x.flip(any_dim(rng, x)),
    lambda rng, x, _: x.tril(rng.randint(-1, 1)),
    lambda rng, x, _: x.mT @ x,
    lambda rng, x, _: torch.cat([x, -x], any_dim(rng, x)),
    lambda rng, x, _: F.pad(x, (rng.randint(-1, 2), rng.randint(0, 2)), value=3),
    lambda rng, x, _: x.contiguous().view(torch.int16).float(),
    lambda rng, x, _: torch.view_as_real(torch.complex(x, x + 1).conj().resolve_conj()),
    lambda rng, x, _: x.clone(),
    lambda rng, x, _: torch.arange(x.numel(), device=x.device).view(x.shape).float(),
]
WRITES = [
    lambda rng, x, _: x.add_(rng.randint(1, 3)),
    lambda rng, x, _: x.fill_(rng.randint(-3, 3)),
    lambda rng, x, y: x.copy_(y.clone()),
    lambda rng, x, _: x.copy_(torch.arange(x.numel()).view(x.shape) % 5),
    lambda rng, x, _: torch.neg(x.clone(), out=x),
    lambda rng, x, _: x.view(torch.int32).bitwise_xor_(-(2**31)),
    lambda rng, x, _: torch.view_as_complex(x.unflatten(-1, (-1, 2))).conj().mul_(1j),
]


def overlaps_itself(x):
    span = x.untyped_storage().nbytes() // x.element_size()
    return torch.arange(span).as_strided(x.shape, x.stride(), x.storage_offset()).unique().numel() < x.numel()


def take_step(rng, pairs):
    kind = rng.choice([VIEWS, VIEWS, OPS, OPS, WRITES])
    step, choices = rng.choice(kind), rng.random()
    (x, x_device), (y, y_device) = pairs[-1 - fraction(rng, min(len(pairs), 4))], pairs[fraction(rng, len(pairs))]
    if kind is WRITES and overlaps_itself(x):
        return
    try:
        result = step(random.Random(choices), x, y)
    except (RuntimeError, IndexError, ValueError, ZeroDivisionError):
        return
    if result.numel() > MOST_ELEMENTS or result.dim() > 5:
        return
    on_device = step(random.Random(choices), x_device, y_device)
    if kind is OPS:
        # Small numbers keep sums exact. One layout on both sides keeps later views, and as_strided, alike.
        result, on_device = (
            t.clamp(-8, 8).clone(memory_format=torch.contiguous_format) + 0 for t in (result, on_device)
        )
    if kind is not WRITES:
        pairs.append((result, on_device))


def run_program(seed, length):
    rng, data = random.Random(seed), torch.Generator().manual_seed(length)
    shape = rng.choice([(length, 6), (2, length, 3), (length, length), (3, 2, length)])
    first = torch.randint(-3, 4, shape, generator=data).float()
    padded_dims = [dim for dim, size in enumerate(shape) if size == length]
    pairs = [(first, testing.upload_padded(first, padded_dims) if rng.random() < 0.7 else first.to("tpu"))]
    modes = [torch.tpu.EagerMode.DEFER_AND_FUSE] * 6 + list(torch.tpu.EagerMode)
    with contextlib.ExitStack() as stack:
        for index in range(STEPS):
            if index % 4 == 0:
                stack.enter_context(torch.tpu.set_eager_mode(rng.choice(modes)))
            take_step(rng, pairs)
            chance, place = rng.random(), fraction(rng, len(pairs))
            if chance < 0.08:
                torch.testing.assert_close(pairs[place][1].cpu(), pairs[place][0], rtol=0, atol=0)
            elif chance < 0.16 and len(pairs) > 1:
                del pairs[place]
        torch.tpu.synchronize()
        for expected, on_device in pairs:
            torch.testing.assert_close(on_device.cpu(), expected, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:.*keeps recompiling", "ignore:Tensor.mT")
@pytest.mark.parametrize("seed", range(24))
def test_random_program(seed):
    with counted() as growth:
        for length in (12, 18, 30, 24, 132):
            run_program(seed, length)
    assert growth["padding_faults"] == 0


if __name__ == "__main__":
    for chosen in range(int(sys.argv[1]), int(sys.argv[2]) + 1):
        print("seed", chosen, flush=True)
        test_random_program(chosen)
