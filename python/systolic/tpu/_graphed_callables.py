"""Modules and functions whose forward and backward passes each replay a graph."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from systolic.tpu._graphs import TPUGraph, check_error_mode, graph
from systolic.tpu.random import default_generators

# A backward pass draws from this far beyond its forward pass, where no forward pass will ever get to.
_BACKWARD_OFFSET = 2**62


def make_graphed_callables(
    callables: Any,
    sample_args: Any,
    num_warmup_iters: int = 3,
    allow_unused_input: bool = False,
    pool: tuple[int, int] | None = None,
    capture_error_mode: str = "global",
    enable_annotations: bool = False,
) -> Any:
    """As `torch.cuda.make_graphed_callables`. Each call returns tensors of its own, which later calls leave alone."""
    check_error_mode(capture_error_mode)
    if torch.is_autocast_enabled("tpu") and torch.is_autocast_cache_enabled():
        raise RuntimeError("make_graphed_callables cannot use autocast's cache; pass cache_enabled=False to autocast")
    if not isinstance(callables, tuple):
        return _graphed(callables, sample_args, num_warmup_iters, allow_unused_input)
    if len(callables) != len(sample_args):
        raise ValueError(f"there are {len(callables)} callables but {len(sample_args)} tuples of sample_args")
    return tuple(
        _graphed(each, samples, num_warmup_iters, allow_unused_input)
        for each, samples in zip(callables, sample_args, strict=True)
    )


def _graphed(function: Any, samples: Sequence[Any], warm_ups: int, allows_unused: bool) -> Any:
    is_module = isinstance(function, torch.nn.Module)
    if is_module and (function._forward_hooks or function._forward_pre_hooks or function._backward_hooks):
        raise RuntimeError("a module's hooks would run twice; register them after make_graphed_callables")
    passes = _Passes(function, samples, list(function.parameters()) if is_module else [], allows_unused)
    for _ in range(warm_ups):
        passes.warm_up()
    passes.capture()
    if not is_module:
        return passes.call
    function.forward = _GraphedForward(function, passes.call)
    return function


class _GraphedForward:
    """A module's `forward`, which replays the graphs while the module is in the mode in which they were captured."""

    def __init__(self, module: torch.nn.Module, replay: Callable[..., Any]) -> None:
        self._module, self._replay = module, replay
        self._own_forward, self._was_training = module.forward, module.training

    def __call__(self, *arguments: Any) -> Any:
        return (self._replay if self._module.training == self._was_training else self._own_forward)(*arguments)

    def __deepcopy__(self, memo: dict[int, Any]) -> Callable[..., Any]:
        """The graphs are tied to this module's weights, so a copy runs without them."""
        return copy.deepcopy(self._own_forward, memo)


@contextlib.contextmanager
def _drawing_for_backward(forward_offset: int) -> Iterator[None]:
    """The distance to the forward pass stays the same, so that a checkpointed layer draws the same numbers again."""
    generator = default_generators[0]
    offset = generator.get_offset()
    generator.set_offset((forward_offset + _BACKWARD_OFFSET) % 2**63)
    try:
        yield
    finally:
        generator.set_offset(offset)


class _Passes:
    """The two graphs of one callable, and the tensors that they are tied to."""

    def __init__(
        self, function: Callable[..., Any], samples: Sequence[Any], weights: list[torch.Tensor], allows_unused: bool
    ) -> None:
        leaves, self._input_structure = pytree.tree_flatten(tuple(samples))
        if not all(isinstance(leaf, torch.Tensor) for leaf in leaves):
            raise TypeError("sample_args must hold only tensors, since a graph cannot take anything else")
        self._function, self._weights, self._allows_unused = function, weights, allows_unused
        self._inputs = [leaf.detach().clone().requires_grad_(leaf.requires_grad) for leaf in leaves]
        self._forward, self._backward = TPUGraph(), TPUGraph()
        self._call_count = 0

    def _run_forward(self) -> list[Any]:
        outputs, self._output_structure = pytree.tree_flatten(
            self._function(*pytree.tree_unflatten(self._inputs, self._input_structure))
        )
        return outputs

    def _run_backward(self, outputs: list[Any], seeds: dict[int, torch.Tensor]) -> list[torch.Tensor | None]:
        sources = [*self._inputs, *self._weights]
        wanted = [source for source in sources if source.requires_grad]
        if not seeds:
            return [None] * len(sources)
        ends = [outputs[place] for place in seeds]
        found = iter(torch.autograd.grad(ends, wanted, list(seeds.values()), allow_unused=self._allows_unused))
        return [next(found) if source.requires_grad else None for source in sources]

    @staticmethod
    def _seeds_for(outputs: list[Any]) -> dict[int, torch.Tensor]:
        return {i: torch.zeros_like(each) for i, each in enumerate(outputs) if getattr(each, "requires_grad", False)}

    def warm_up(self) -> None:
        outputs = self._run_forward()
        self._run_backward(outputs, self._seeds_for(outputs))

    def capture(self) -> None:
        with graph(self._forward):
            outputs = self._run_forward()
        self._seeds = self._seeds_for(outputs)
        with _drawing_for_backward(default_generators[0].get_offset()), graph(self._backward):
            self._gradients = self._run_backward(outputs, self._seeds)
        self._outputs = pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, outputs)

    def call(self, *arguments: Any) -> Any:
        leaves, structure = pytree.tree_flatten(arguments)
        if structure != self._input_structure:
            raise ValueError("a graphed callable takes as many tensors as its sample_args had, in the same nesting")
        for place, (given, sample) in enumerate(zip(leaves, self._inputs, strict=True)):
            if not _is_like(given, sample):
                raise ValueError(
                    f"tensor {place} of a graphed callable must be like its sample: of shape {tuple(sample.shape)} and "
                    f"{sample.dtype}, on {sample.device}, with requires_grad={sample.requires_grad}; "
                    "make another callable for other arguments"
                )
        outputs = _Replay.apply(self, *leaves, *self._weights)  # type: ignore[no-untyped-call]
        return pytree.tree_unflatten(outputs, self._output_structure)

    def replay_forward(self, context: Any, arguments: Sequence[torch.Tensor]) -> tuple[Any, ...]:
        for own, given in zip(self._inputs, arguments, strict=False):
            own.copy_(given)
        self._call_count += 1
        context.call_number, context.offset = self._call_count, default_generators[0].get_offset()
        self._forward.replay()
        # A clone shares its tensor's buffer, and so costs no copy.
        outputs = pytree.tree_map_only(torch.Tensor, torch.clone, self._outputs)
        tensors = ((place, each) for place, each in enumerate(outputs) if isinstance(each, torch.Tensor))
        context.mark_non_differentiable(*(each for place, each in tensors if place not in self._seeds))
        return tuple(outputs)

    def replay_backward(self, context: Any, gradients: Sequence[torch.Tensor]) -> list[torch.Tensor | None]:
        if context.call_number != self._call_count:
            raise RuntimeError(
                "a graphed callable keeps the activations of its latest call alone; run backward before the next call"
            )
        for place, seed in self._seeds.items():
            seed.copy_(gradients[place])
        with _drawing_for_backward(context.offset):
            self._backward.replay()
        return [None if each is None else each.clone() for each in self._gradients]


def _is_like(given: object, sample: torch.Tensor) -> bool:
    if not isinstance(given, torch.Tensor) or (given.requires_grad and not sample.requires_grad):
        return False
    return (given.shape, given.dtype, given.device) == (sample.shape, sample.dtype, sample.device)


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, passes: _Passes, *tensors: torch.Tensor) -> tuple[Any, ...]:
        ctx.passes = passes
        return passes.replay_forward(ctx, tensors)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return (None, *ctx.passes.replay_backward(ctx, gradients))
