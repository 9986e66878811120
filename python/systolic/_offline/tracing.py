"""Records a function as it would run on the device, and leaves its tensors and objects as they were.

For the length of the call, each tensor that the function can reach trades its insides with a placeholder. So a model,
its optimizer and any closure all see a tensor on "tpu", and still see the same object.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from systolic import _C
from systolic._base.dynamo import hide_from_dynamo
from systolic._offline import sites
from systolic._offline.reach import Reach, reach

_compiled_graphs: dict[str, None] = {}
_target: str | None = None


@dataclasses.dataclass
class Trace:
    """One call of the function."""

    recorded: _C.Recorded
    compiled_graphs: list[str]
    """The programs of each graph of `torch.compile` that it ran, for the target that was given."""


@hide_from_dynamo
def on_compiled_graph(programs_for: Callable[[str | None], list[str]]) -> None:
    """The shim calls this after each call of a compiled graph, and lends the function for the call."""
    _compiled_graphs.update(dict.fromkeys(programs_for(_target)))


def trace(
    function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], target: str | None = None
) -> Trace:
    """A step that gives an optimizer its state is recorded a second time, since that is the step that repeats."""
    global _target
    _target = target
    optimizers = reach(function, args, kwargs).optimizers
    with contextlib.ExitStack() as stack:
        if _is_ranked():
            from systolic._distributed import groups

            stack.enter_context(groups.recording_fake_groups())
        for optimizer in optimizers:
            stack.enter_context(_with_own_state(optimizer))
        sizes = [len(optimizer.state) for optimizer in optimizers]
        first = _trace_without_reads(function, args, kwargs)
        if sizes == [len(optimizer.state) for optimizer in optimizers]:
            return first
        second = _trace_without_reads(function, args, kwargs)
        return Trace(second.recorded, list(dict.fromkeys(first.compiled_graphs + second.compiled_graphs)))


def _is_ranked() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


@contextlib.contextmanager
def _with_own_state(optimizer: torch.optim.Optimizer) -> Iterator[None]:
    state, settings = optimizer.state, [dict(group) for group in optimizer.param_groups]
    optimizer.state = _copy_state(optimizer, torch.clone, lambda tensor: tensor.is_cpu and not tensor.dim())
    try:
        yield
    finally:
        optimizer.state = state
        for group, saved in zip(optimizer.param_groups, settings, strict=False):
            group.update(saved)


def _copy_state(
    optimizer: torch.optim.Optimizer, convert: Callable[[Any], Any], applies: Callable[[torch.Tensor], bool]
) -> Any:
    state = optimizer.state.copy()
    for parameter, own in state.items():
        state[parameter] = pytree.tree_map_only(torch.Tensor, lambda x: convert(x) if applies(x) else x, own)
    return state


def _trace_without_reads(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Trace:
    try:
        return _trace_once(function, args, kwargs)
    except _C.NeedsDataError:
        # Libraries that peek at a tensor to take a short cut, as Transformers does with masks, don't when compiled.
        with _seeming_compiled():
            return _trace_once(function, args, kwargs)


@contextlib.contextmanager
def _seeming_compiled() -> Iterator[None]:
    """But not to optimizers, which would then pass their step sizes as tensors, and DTensor refuses those."""

    def setter(flag: bool) -> Callable[..., None]:
        return lambda *_: setattr(torch.compiler, "_is_compiling_flag", flag)

    with contextlib.ExitStack() as stack:
        stack.callback(setter(torch.compiler._is_compiling_flag))
        stack.enter_context(register_optimizer_step_pre_hook(setter(False)))
        stack.enter_context(register_optimizer_step_post_hook(setter(True)))
        setter(True)()
        yield


def _trace_once(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Trace:
    before = reach(args, kwargs, function)
    tensors = _bound_for_device(before, reach_of_arguments=pytree.tree_leaves((args, kwargs)))
    wrappers = [tensor for tensor in tensors if is_traceable_wrapper_subclass(tensor)]
    tensors = [tensor for tensor in tensors if not is_traceable_wrapper_subclass(tensor)]
    wholes = _whole_storages(tensors)
    snapshots = [(container, container.copy()) for container in before.containers if _can_restore(container)]

    def run(placeholders: list[torch.Tensor]) -> list[torch.Tensor]:
        given = {_storage_of(placeholder) for placeholder in placeholders}
        # As under spmd_safe, ranks may have other numbers, such as the bounds of a vocabulary's shard.
        _C.set_literal(not _is_ranked())

        def is_new(thing: object) -> bool:
            if is_traceable_wrapper_subclass(thing):
                return any(map(is_new, _parts_of(thing)))
            return isinstance(thing, torch.Tensor) and thing.device.type == "tpu" and _storage_of(thing) not in given

        stand_ins = [*_views_like(tensors, wholes, placeholders), *map(_wrapper_on_device, wrappers)]
        with _standing_in([*tensors, *wrappers], stand_ins):
            try:
                after = reach(function(*args, **kwargs), args, kwargs, function).tensors
                grads = [tensor.grad for tensor in after if tensor.is_leaf]
                # What is returned, or left in a place from which it can be read, must be computed.
                parts = [part for tensor in (*after, *grads) if tensor is not None for part in _parts_of(tensor)]
                # FSDP keeps the tensors of gathered weights, but frees their storage.
                results = [part.detach() for part in parts if is_new(part) and part.untyped_storage().nbytes()]
                for optimizer in before.optimizers:
                    optimizer.state = _copy_state(optimizer, _blank_like, is_new)
            except BaseException:
                _restore(snapshots, None)
                raise
            # FSDP's notes of what it has gathered must go back together with its tensors.
            own = {id(vars(optimizer)) for optimizer in before.optimizers}
            _restore(snapshots, is_new)
            _restore([each for each in snapshots if wrappers and id(each[0]) not in own], None)
            return results

    _compiled_graphs.clear()
    _C.enter(is_offline=True)
    try:
        # No data is needed to draw a random number, and none may be used up.
        with torch.random.fork_rng(devices=[]):
            recorded = _C.Recorded(run, [_blank_like(whole) for whole in wholes.values()])
    except RuntimeError as error:
        if "meta" in str(error) and "device" in str(error):
            error.add_note("If that is a weight which the function finds by other means, pass its model in `args`.")
        raise
    finally:
        _C.leave()
        sites.forget_autograd_nodes()
    return Trace(recorded, list(_compiled_graphs))


def _bound_for_device(found: Reach, reach_of_arguments: list[Any]) -> list[torch.Tensor]:
    """Of the tensors on the CPU, those that a user would move are the arguments and what belongs to a model."""
    moved = [*reach_of_arguments]
    for module in found.modules:
        moved += [*module._parameters.values(), *module._buffers.values()]
    for optimizer in found.optimizers:
        moved += [each for each in pytree.tree_leaves(list(optimizer.state.values())) if getattr(each, "ndim", 0)]
    identities = set(map(id, moved))
    chosen = [tensor for tensor in found.tensors if not tensor.is_cpu or id(tensor) in identities]
    return [tensor for tensor in chosen if not isinstance(tensor, torch._subclasses.FakeTensor)]


def _parts_of(tensor: Any) -> list[torch.Tensor]:
    """The plain tensors within one such as a DTensor."""
    if not is_traceable_wrapper_subclass(tensor):
        return [tensor] if isinstance(tensor, torch.Tensor) else []
    return [part for name in tensor.__tensor_flatten__()[0] for part in _parts_of(getattr(tensor, name))]


def _whole_storages(tensors: list[torch.Tensor]) -> dict[int, torch.Tensor]:
    """What needs a placeholder: by its storage, a tensor that others are views of, and by its id, any other."""
    covering: dict[int, torch.Tensor] = {}
    for tensor in sorted(tensors, key=torch.Tensor.dim):
        if tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes():
            covering[_storage_of(tensor)] = tensor
    wholes = {}
    for tensor in tensors:
        whole = covering.get(_storage_of(tensor))
        is_view = whole is not None and whole.dtype == tensor.dtype and tensor.numel() > 0
        wholes[_storage_of(tensor) if is_view else id(tensor)] = whole if whole is not None and is_view else tensor
    return wholes


def _views_like(
    tensors: list[torch.Tensor], wholes: dict[int, torch.Tensor], placeholders: list[torch.Tensor]
) -> Iterator[torch.Tensor]:
    by_key = dict(zip(wholes, placeholders, strict=True))
    for tensor in tensors:
        if id(tensor) in by_key:
            yield by_key[id(tensor)].detach()
        else:
            yield (
                by_key[_storage_of(tensor)].as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).detach()
            )


def _wrapper_on_device(wrapper: torch.Tensor) -> torch.Tensor:
    return torch.Tensor._make_wrapper_subclass(
        type(wrapper), wrapper.shape, wrapper.stride(), dtype=wrapper.dtype, device=torch.device("tpu", 0)
    )


@contextlib.contextmanager
def _standing_in(tensors: list[torch.Tensor], stand_ins: list[torch.Tensor]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for tensor, stand_in in zip(tensors, stand_ins, strict=True):
            stand_in.requires_grad_(tensor.requires_grad)
            if isinstance(tensor, torch.nn.Parameter):
                _C.mark_parameter(stand_in)
            torch._C._swap_tensor_impl(tensor, stand_in)
            stack.callback(torch._C._swap_tensor_impl, tensor, stand_in)
        yield


def _can_restore(container: object) -> bool:
    return type(container).__module__ in ("builtins", "collections")


def _restore(snapshots: list[tuple[Any, Any]], is_unwanted: Callable[[object], bool] | None) -> None:
    """Undoes each change that left an unwanted thing in one of the user's objects, or with None every change."""
    for container, saved in snapshots:
        old = set(map(id, _items(saved)))
        added = [item for item in _items(container) if id(item) not in old]
        if is_unwanted is None or any(map(is_unwanted, pytree.tree_leaves(added))):
            container.clear()
            (container.update if isinstance(container, dict) else container.extend)(saved)


def _items(container: Any) -> list[Any]:
    return list(container.values() if isinstance(container, dict) else container)


def _blank_like(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_like(tensor.detach(), device="meta")


def _storage_of(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)
