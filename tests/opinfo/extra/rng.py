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


def _fused_dropout(x, keep):
    """The CPU lacks the op, and lends the shapes and dtypes of a relative."""
    output, mask = torch.native_dropout(x, 1 - keep, True) if x.is_cpu else torch._fused_dropout(x, keep)
    return output, mask.byte()


@samples_for(_fused_dropout, differentiable=True)
def fused_dropout(make):
    yield call(make(4, 8), 0.75)


@samples_for(lambda x, mask, scale: x * mask * scale if x.is_cpu else torch._masked_scale(x, mask, scale))
def masked_scale(make):
    yield call(make(4, 8), make(4, 8, dtype=torch.bool).byte(), 2.0)


@samples_for(lambda x: [torch.randperm(len(x), device=x.device, **given) for given in ({}, {"generator": None})])
def randperm(make):
    yield call(make(7))


@samples_for(torch.poisson, dtypes=(torch.float32,))
def poisson(make):
    yield call(make(4, 8, low=0, high=30))


@samples_for(torch.binomial, dtypes=(torch.float32,))
def binomial(make):
    yield call(make(4, 8, low=0, high=90).floor(), make(4, 8, low=0, high=1))


@samples_for(torch._standard_gamma, dtypes=(torch.float32,))
def standard_gamma(make):
    yield call(make(4, 8, low=0.1))


@samples_for(torch._sample_dirichlet, dtypes=(torch.float32,))
def sample_dirichlet(make):
    yield call(make(4, 8, low=0.1))


# The CPU evaluates fitted approximations of these gradients. test_distributions.py checks ours more closely.
FITTED = {torch.float32: (5e-3, 1e-4)}


@samples_for(torch._standard_gamma_grad, dtypes=(torch.float32,), tolerances=FITTED)
def standard_gamma_grad(make):
    yield call(make(4, 8, low=0.1), make(4, 8, low=0.1))


@samples_for(torch._dirichlet_grad, dtypes=(torch.float32,), tolerances=FITTED)
def dirichlet_grad(make):
    yield call(make(4, 8, low=0.1, high=0.9), make(4, 8, low=0.5, high=2), make(4, 8, low=3, high=5))
