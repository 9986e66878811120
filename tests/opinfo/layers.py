"""Entries from PyTorch's databases of modules and of optimizers."""

import dataclasses

import torch
from torch.nn.utils.rnn import PackedSequence
from torch.utils._pytree import tree_map

from tests.opinfo.entry import Entry, OnCpu, call

OPTIMIZER_STEPS = 3


@dataclasses.dataclass(frozen=True)
class Opaque:
    """Keeps an argument out of reach of the functions that move a sample."""

    value: object

    def __repr__(self):
        return " ".join(repr(self.value).split())[:60]


def entries():
    from torch.testing._internal.common_modules import module_db
    from torch.testing._internal.common_optimizers import optim_db

    modules = {info.name: _module_entry(info) for info in module_db}
    return [*modules.values(), *map(_optimizer_entry, optim_db)]


def _run_module(module, state, args, kwargs):
    return torch.func.functional_call(module.value, state, args, kwargs)


def _keep_lengths_on_cpu(value):
    return value._replace(batch_sizes=OnCpu(value.batch_sizes)) if isinstance(value, PackedSequence) else value


def _module_entry(info):
    def make_samples(dtype, requires_grad):
        for training in (True, False) if info.train_and_eval_differ else (True,):
            for sample in info.module_inputs_func(info, "cpu", dtype, requires_grad, training):
                if (forward := sample.forward_input) is None:
                    continue
                module = info.module_cls(*sample.constructor_input.args, **sample.constructor_input.kwargs)
                if info.is_lazy:
                    module(*forward.args, **forward.kwargs)
                module.to(dtype).train(training).requires_grad_(requires_grad)
                state = {
                    name: tensor.detach().requires_grad_(tensor.requires_grad)
                    for name, tensor in (*module.named_parameters(), *module.named_buffers())
                }
                inputs = (tuple(forward.args), forward.kwargs)
                yield call(Opaque(module), state, *tree_map(_keep_lengths_on_cpu, inputs, is_leaf=_is_packed))

    return Entry(f"module.{info.name}", _run_module, make_samples, {torch.float32}, {torch.float32})


def _is_packed(value):
    return isinstance(value, PackedSequence)


def _optimize(kind, settings, starts, targets):
    params = [start.clone().requires_grad_() for start in starts]
    optimizer = kind.value(params, **settings.value)

    def closure():
        optimizer.zero_grad()
        loss = sum((param - target).pow(4).mean() for param, target in zip(params, targets, strict=True))
        loss.backward()
        return loss

    for _ in range(OPTIMIZER_STEPS):
        optimizer.step(closure)
    return params


def _optimizer_entry(info):
    def make_samples(dtype, _requires_grad):
        switches = [{}, *({name: True} for name in info.supported_impls if name in ("foreach", "fused"))]
        for sample in info.optim_inputs_func(device="cpu", dtype=dtype):
            for switch in switches:
                tensors = [[torch.randn(shape, dtype=dtype) for shape in [(2, 3), (4, 2)]] for _ in range(2)]
                yield call(Opaque(info.optim_cls), Opaque({**sample.kwargs, **switch}), *tensors)

    return Entry(f"optimizer.{info.name}", _optimize, make_samples, {torch.float32})
