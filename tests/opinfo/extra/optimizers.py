"""The fused optimizers and GradScaler's ops. They return nothing, and are judged by their arguments' storages."""

import torch

from tests.opinfo.entry import call
from tests.opinfo.extra import samples_for

F32 = (torch.float32,)
SHAPES = [(3, 4), (5,)]
SCALINGS = [{}, *({"grad_scale": torch.tensor(4.0), "found_inf": torch.tensor(found)} for found in (0.0, 1.0))]


def _tensors(make, **options):
    return [make(*shape, **options) for shape in SHAPES]


def _steps():
    return [torch.tensor(1.0), torch.tensor(7.0)]


def _adam_calls(make):
    for scaling, flag in zip(SCALINGS, (False, True, True), strict=True):
        squares, peaks = _tensors(make, low=0), _tensors(make, low=0) if flag else []
        state = _tensors(make), _tensors(make), _tensors(make), squares, peaks, _steps()
        settings = {"beta1": 0.9, "beta2": 0.999, "weight_decay": 0.1, "eps": 1e-8, "amsgrad": flag, "maximize": flag}
        yield call(*state, lr=torch.tensor(0.01) if flag else 0.01, **settings, **scaling)


@samples_for(torch._fused_adam_, dtypes=F32)
def fused_adam(make):
    yield from _adam_calls(make)


@samples_for(torch._fused_adamw_, dtypes=F32)
def fused_adamw(make):
    yield from _adam_calls(make)


@samples_for(torch._fused_sgd_, dtypes=F32)
def fused_sgd(make):
    plain = {"weight_decay": 0, "momentum": 0, "lr": 0.1, "dampening": 0}
    plain |= {"nesterov": False, "maximize": False, "is_first_step": False}
    yield call(_tensors(make), _tensors(make), [], **plain)
    changes = [{"is_first_step": True}, {"nesterov": True, "maximize": True, "dampening": 0.2}, {}]
    for scaling, change in zip(SCALINGS, changes, strict=True):
        settings = plain | {"weight_decay": 0.1, "momentum": 0.9} | change | scaling
        yield call(_tensors(make), _tensors(make), _tensors(make), **settings)


@samples_for(torch._fused_adagrad_, dtypes=F32)
def fused_adagrad(make):
    for scaling in SCALINGS:
        settings = {"lr": 0.1, "lr_decay": 0.01, "weight_decay": 0.1, "eps": 1e-10, "maximize": bool(scaling)}
        yield call(_tensors(make), _tensors(make), _tensors(make, low=0), _steps(), **settings, **scaling)


@samples_for(torch._amp_foreach_non_finite_check_and_unscale_)
def unscale(make):
    for last in (1, torch.inf, torch.nan):
        yield call([make(3, 4), make(5).fill_(last)], torch.zeros(1), torch.tensor(0.25))


@samples_for(torch._amp_update_scale_, dtypes=F32)
def update_scale(make):
    for scale, streak, found in [(8.0, 0, 0.0), (8.0, 2, 0.0), (8.0, 2, 1.0), (3e38, 2, 0.0)]:
        yield call(torch.tensor(scale), torch.tensor(streak, dtype=torch.int32), torch.tensor([found]), 2, 0.5, 3)
