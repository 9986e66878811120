"""Writes into an existing tensor."""

import torch

from tests.opinfo.entry import OnCpu, call
from tests.opinfo.extra import ALL_KINDS, samples_for


@samples_for(torch.Tensor.copy_, dtypes=ALL_KINDS)
def copy_(make):
    yield call(make(3, 4), make(3, 4))
    yield call(make(3, 4), make(4))
    yield call(make(3, 4), make(3, 4, dtype=torch.int32))
    yield call(make(5, 6)[1:4, ::2], make(3, 3))
    yield call(make(5, 6)[2], OnCpu(make(6)))


@samples_for(torch.Tensor.fill_, dtypes=ALL_KINDS)
def fill_(make):
    yield call(make(3, 4), 1)
    yield call(make(3, 4), make())
    yield call(make(3, 4)[:, 1], 0)
