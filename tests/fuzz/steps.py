"""What random programs are made of. A step takes its choices and two tensors, and keeps whole numbers whole."""

import torch
import torch.nn.functional as F

GRAIN = 10_000


class Choices:
    """Decisions from a few numbers below GRAIN, so that both devices make the same ones, and Dynamo can follow."""

    def __init__(self, draws):
        self.draws, self.used = draws, 0

    def below(self, limit):
        self.used += 1
        return self.draws[self.used % len(self.draws)] * limit // GRAIN

    def randint(self, low, high):
        return low + self.below(high - low + 1)

    def choice(self, options):
        return options[self.below(len(options))]

    def permutation(self, count):
        left = list(range(count))
        return [left.pop(self.below(count - taken)) for taken in range(count)]


def any_dim(rng, x):
    return rng.randint(-x.dim(), x.dim() - 1) if x.dim() else 0


def slice_view(rng, x, _):
    dim = any_dim(rng, x)
    start = rng.below(x.size(dim))
    stop = start + 1 + rng.below(x.size(dim) - start)
    return x[(slice(None),) * (dim % x.dim()) + (slice(start, stop, rng.choice([1, 1, 2, 3])),)]


def select_view(rng, x, _):
    dim = any_dim(rng, x)
    return x.select(dim, rng.below(x.size(dim)))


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
    result = x.clone(memory_format=torch.contiguous_format).resize_(2, 1 + rng.below(x.numel()))
    result.view(-1)[x.numel() :] = 1
    return result


def in_channels_last(rng, x, _):
    return x.reshape(1, x.size(0), -1, 1).repeat(2, 1, 1, 2).contiguous(memory_format=torch.channels_last)


def indices_into(rng, x, dim):
    """Two different ones, if there is room."""
    return (torch.arange(min(2, x.size(dim)), device=x.device) + rng.below(x.size(dim))) % x.size(dim)


def indexed(rng, x, _):
    dim = any_dim(rng, x)
    return x.index_select(dim, indices_into(rng, x, dim))


def sorted_by_gather(rng, x, _):
    dim = any_dim(rng, x)
    return x.gather(dim, x.argsort(dim=dim, stable=True))


def index_added(rng, x, _):
    dim = any_dim(rng, x)
    index = indices_into(rng, x, dim)
    return x.index_add_(dim, index, x.index_select(dim, index))


def shifted(rng, x, _):
    """Reads what it overwrites, which a compiler that updates in place must notice."""
    dim = any_dim(rng, x)
    length = x.size(dim) - 1
    x.narrow(dim, 1, length).copy_(-x.narrow(dim, 0, length))
    return x


def convolved(rng, x, _):
    weight = torch.arange(6, device=x.device).view(2, 1, 3).float() - 2
    return F.conv1d(x.reshape(-1, 1, x.size(-1)), weight, stride=rng.randint(1, 2), padding=rng.randint(0, 2))


VIEWS = {
    "slice": slice_view,
    "select": select_view,
    "split": split_view,
    "channels_last": in_channels_last,
    "permute": lambda rng, x, _: x.permute(rng.permutation(x.dim())),
    "flatten": lambda rng, x, _: x.flatten(any_dim(rng, x) % max(x.dim() - 1, 1)),
    "merge": lambda rng, x, _: x.flatten(0, 1),
    "unsqueeze": lambda rng, x, _: x.unsqueeze(any_dim(rng, x)),
    "diagonal": lambda rng, x, _: x.diagonal(rng.randint(-1, 1)),
    "chunk": lambda rng, x, _: x.chunk(rng.randint(2, 3), any_dim(rng, x))[-1],
    "expand": lambda rng, x, _: x.expand(2, *x.shape),
    "unfold": lambda rng, x, _: x.unfold(any_dim(rng, x), 2, rng.randint(1, 3)),
    "complex": complex_view,
    "set": set_view,
    "resize": resized,
    "negative": lambda rng, x, _: x._neg_view(),
    "as_strided": strided_view,
    "data": lambda rng, x, _: x.data,
}
OPS = {
    "add": lambda rng, x, y: x + y,
    "multiply": lambda rng, x, y: x * y,
    "scale": lambda rng, x, _: x * rng.randint(-2, 2) + 1,
    "where": lambda rng, x, _: torch.where(x > 0, x, -2 * x),
    "sum": lambda rng, x, _: x.sum(any_dim(rng, x), keepdim=rng.choice([False, True])),
    "amax": lambda rng, x, _: x.amax(any_dim(rng, x)),
    "argmax": lambda rng, x, _: x.argmax(any_dim(rng, x)).float(),
    "cumsum": lambda rng, x, _: x.cumsum(any_dim(rng, x)),
    "argsort": lambda rng, x, _: x.sort(dim=any_dim(rng, x), stable=True).indices.float(),
    "gather": sorted_by_gather,
    "index_select": indexed,
    "flip": lambda rng, x, _: x.flip(any_dim(rng, x)),
    "roll": lambda rng, x, _: x.roll(rng.randint(-3, 3), any_dim(rng, x)),
    "tril": lambda rng, x, _: x.tril(rng.randint(-1, 1)),
    "matmul": lambda rng, x, _: x.mT @ x,
    "convolve": convolved,
    "cat": lambda rng, x, _: torch.cat([x, -x], any_dim(rng, x)),
    "pad": lambda rng, x, _: F.pad(x, (rng.randint(-1, 2), rng.randint(0, 2)), value=3),
    "narrow_dtype": lambda rng, x, _: (x.to(rng.choice([torch.bfloat16, torch.int16, torch.int64])) + 1).float(),
    "clone": lambda rng, x, _: x.clone(),
    "arange": lambda rng, x, _: torch.arange(x.numel(), device=x.device).view(x.shape).float(),
    "mask": lambda rng, x, _: x[x > 0],
    "bits": lambda rng, x, _: (x.abs() + 1).contiguous().view(torch.int16).float(),
    "conjugate": lambda rng, x, _: torch.view_as_real(torch.complex(x, x + 1).conj().resolve_conj()),
}
WRITES = {
    "add_": lambda rng, x, _: x.add_(rng.randint(1, 3)),
    "fill_": lambda rng, x, _: x.fill_(rng.randint(-3, 3)),
    "copy_": lambda rng, x, y: x.copy_(y.clone()),
    "masked_fill_": lambda rng, x, _: x.masked_fill_(x > 1, rng.randint(-3, 3)),
    "index_add_": index_added,
    "shift_": shifted,
    "flip_": lambda rng, x, _: x.copy_(x.flip(any_dim(rng, x))),
    "upload": lambda rng, x, _: x.copy_(torch.arange(x.numel()).view(x.shape) % 5),
    "out": lambda rng, x, _: torch.neg(x.clone(), out=x),
    "xor_": lambda rng, x, _: x.view(torch.int32).bitwise_xor_(-(2**31)),
    "turn_": lambda rng, x, _: torch.view_as_complex(x.unflatten(-1, (-1, 2))).conj().mul_(1j),
}
STEPS = VIEWS | OPS | WRITES
# These reach past a tensor's own elements, or hide from autograd. PyTorch defines no gradient or graph for them.
EAGER_ONLY = {"complex", "set", "resize", "negative", "as_strided", "data", "bits", "upload", "out", "xor_", "turn_"}
