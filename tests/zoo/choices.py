"""Makes both devices choose alike, where a model draws random numbers or a last bit decides a choice."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

# Of a tensor's largest element.
TIE = 1e-5
RELU_GRADIENTS = (torch.ops.aten.threshold_backward.default, torch.ops.aten.leaky_relu_backward.default)


class DrawsOnTheCpu(TorchDispatchMode):
    """Gives a model that is random even in evaluation the CPU's numbers."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded not in op.tags or "attention" in op.name():
            return op(*args, **kwargs)
        tensors = [each for each in tree_leaves(args) if isinstance(each, torch.Tensor)]
        device = kwargs.get("device") or (tensors[0].device if tensors else "cpu")
        on_cpu = kwargs | ({"device": torch.device("cpu")} if "device" in kwargs else {})
        result = op(*tree_map_only(torch.Tensor, torch.Tensor.cpu, args), **on_cpu)
        return (
            args[0].copy_(result)
            if op._schema.is_mutable
            else tree_map_only(torch.Tensor, lambda x: x.to(device), result)
        )


class SharedTies(TorchDispatchMode):
    """Notes the device's choices. The CPU then makes the same ones, wherever its own values are a tie.

    The choices are what `topk` and `max` pick, and on which side of zero the gradient of a ReLU finds each element.
    """

    def __init__(self):
        super().__init__()
        self.picks = []
        self.signs = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op in RELU_GRADIENTS:
            args = (args[0], self._share_signs(args[1]), *args[2:])
        result = op(*args, **(kwargs or {}))
        if op is torch.ops.aten.topk.default:
            return self._share_picks(args[0], args[2] if len(args) > 2 else -1, *result, len(args) < 5 or args[4])
        if op is torch.ops.aten.max.dim:
            return self._share_picks(args[0], args[1], *result, is_sorted=True)
        return result

    def _share_signs(self, own):
        if not own.is_cpu:
            self.signs.append(own.cpu())
        elif self.signs and (noted := self.signs.pop(0)).shape == own.shape and own.numel():
            return torch.where(torch.maximum(own.abs(), noted.abs()) <= _slack(own), noted, own)
        return own

    def _share_picks(self, own, dim, values, indices, is_sorted):
        if not indices.is_cpu:
            self.picks.append(indices.cpu())
        elif self.picks and (picked := self.picks.pop(0)).shape == indices.shape and picked.numel():
            scores = own.gather(dim, picked if picked.dim() == own.dim() else picked.unsqueeze(dim)).view_as(values)
            pair = (scores, values) if is_sorted else (scores.sort(dim).values, values.sort(dim).values)
            if torch.allclose(*pair, rtol=0, atol=_slack(values)):
                return scores, picked
        return values, indices


def _slack(values):
    return TIE * values.nan_to_num(0, 0, 0).abs().max().item()
