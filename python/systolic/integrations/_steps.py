"""What a server's step through a model's layers is given, besides its caches."""

import contextlib
import contextvars
import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from systolic.integrations._serving import unpad

_stand_ins: contextvars.ContextVar[Mapping[int, torch.Tensor]] = contextvars.ContextVar("stand_ins")


class StepInputs(NamedTuple):
    tokens: np.ndarray
    positions: np.ndarray
    slots: np.ndarray
    page_table: np.ndarray
    query_starts: np.ndarray
    lengths: np.ndarray


def padding(rows: int, table_shape: tuple[int, int]) -> StepInputs:
    """Its rows belong to no sequence, and write to page 0, which neither server gives to a request."""
    return StepInputs(
        tokens=np.zeros(rows, np.int32),
        positions=np.zeros(rows, np.int64),
        slots=np.zeros(rows, np.int32),
        page_table=np.zeros(table_shape, np.int32),
        query_starts=np.zeros(table_shape[0] + 1, np.int32),
        lengths=np.zeros(table_shape[0], np.int32),
    )


def write_slots(cache: torch.Tensor, slots: torch.Tensor, rows: torch.Tensor) -> None:
    """The cache is [pages, page size, ...]. Through a flattened view, XLA's CPU compiler would copy all of it twice."""
    page_size = cache.shape[1]
    cache.index_put_((slots.div(page_size, rounding_mode="trunc"), slots.fmod(page_size)), rows.to(cache.dtype))


def unpad_weights(model: torch.nn.Module) -> None:
    for weight in Weights(model).tensors:
        # An upload lays a tensor out by its dimensions, whatever its strides, and some weights' order was chosen.
        unpad(weight.permute(weight.dim_order()))


def add_bias_on_every_rank(layer: Any, rank: int) -> None:
    """For a linear layer whose ranks' results are summed. Both servers add its bias on the first rank alone.

    The ranks need the same program, so here the others add zeros.
    """
    if layer.bias is None or layer.skip_bias_add:
        return
    apply = layer.quant_method.apply
    layer.quant_method = copy.copy(layer.quant_method)
    layer.quant_method.apply = lambda own, rows, bias=None: apply(own, rows, own.bias * float(rank == 0))


def stand_in_for(weight: torch.Tensor | None) -> torch.Tensor | None:
    """Within a step, for a weight that is kept outside its module too. The weight itself would become a constant."""
    return _stand_ins.get({}).get(id(weight), weight)


class Weights:
    """A model's parameters and buffers on the device. As a program's arguments, they may be updated later."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._places = [
            (table, name, weight)
            for module in model.modules()
            for table in (module._parameters, module._buffers)
            for name, weight in table.items()
            if weight is not None and weight.device.type == "tpu"
        ]
        self.tensors = list({id(weight): weight for _, _, weight in self._places}.values())

    @contextlib.contextmanager
    def replaced_by(self, tensors: Sequence[torch.Tensor]) -> Iterator[None]:
        """`functional_call` would leave its arguments in any module that layers share, such as the rotary one."""
        stand_ins = dict(zip(map(id, self.tensors), tensors, strict=True))
        token = _stand_ins.set({**_stand_ins.get({}), **stand_ins})
        try:
            for table, name, own in self._places:
                table[name] = stand_ins[id(own)]  # type: ignore[assignment]
            yield
        finally:
            _stand_ins.reset(token)
            for table, name, own in self._places:
                table[name] = own  # type: ignore[assignment]
