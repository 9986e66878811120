"""Ops that draw random numbers, or use a draw."""

import torch

from tests.opinfo.entry import call
from tests.opinfo.extra import samples_for


@samples_for(torch.native_dropout, differentiable=True)
def native_dropout(make):
    yield call(make(4, 8), 0.25, True)
    yield call(make(4, 8), 0.25, False)


@samples_for(torch.Tensor.bernoulli_)
def bernoulli_(make):
    yield call(make(4, 8), 0.25)
    yield call(make(4, 8), make(8, low=0, high=1))


@samples_for(torch.Tensor.random_, dtypes=(torch.int64, torch.float32))
def random_(make):
    yield call(make(4, 8))
    yield call(make(4, 8), 10)
    yield call(make(4, 8), -5, 5)
