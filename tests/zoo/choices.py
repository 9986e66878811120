"""Makes both devices choose alike, where a model draws random numbers or picks among equal scores."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

# Of the largest score.
TIE = 1e-5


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
    """Notes what each `topk` picks on the device. The CPU then picks the same, if by its own scores that is a tie."""

    def __init__(self):
        super().__init__()
        self.picks = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if op is not torch.ops.aten.topk.default:
            return result
        values, indices = result
        if not indices.is_cpu:
            self.picks.append(indices.cpu())
        elif self.picks and (picked := self.picks.pop(0)).shape == indices.shape and picked.numel():
            dim = args[2] if len(args) > 2 else -1
            scores = args[0].gather(dim, picked)
            slack = TIE * values.nan_to_num(0, 0, 0).abs().max().item()
            is_sorted = len(args) < 5 or args[4]
            pair = (scores, values) if is_sorted else (scores.sort(dim).values, values.sort(dim).values)
            if torch.allclose(*pair, rtol=0, atol=slack):
                return scores, picked
        return result
