"""Runs `score_mod`, its gradient or `mask_mod` once, on values that stand for every score, to find a kernel's formula.

What depends on neither the score nor both positions is computed outside the kernel, for all positions at once. Any op
will do there. So `document[query] == document[key]` is two gathers outside, and one comparison within. For what must be
within and cannot be, NotImplementedError is raised.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex
from torch.utils import _pytree as pytree

from systolic._compile import control_flow, flex_rules
from systolic._compile.flex_formula import GRAD, PRODUCT, Step

aten = torch.ops.aten
BATCH, HEAD, QUERY, KEY = range(4)
Dims = tuple[int, ...]

_COPIES = {aten.alias, aten.clone, aten.detach, aten.expand, aten.reshape, aten.sum, aten.view, aten._to_copy}
_FILLS = {aten.full_like, aten.new_full, aten.new_ones, aten.new_zeros, aten.ones_like, aten.zeros_like}


class _Value(Tensor):
    """A tensor as a mod sees it, for one score. It is either `held` outside the kernel, or the result of `steps`."""

    tracer: "Tracer"
    held: Tensor | None
    """With a leading dimension for each of `dims`."""
    dims: Dims
    """Those of the scores along which it varies."""
    steps: flex_rules.Words
    is_aliased: bool
    """A write to it would have to show in another value, or outside the mod."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, op: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        values = [each for each in pytree.tree_leaves((args, kwargs)) if isinstance(each, _Value)]
        with torch.overrides.enable_reentrant_dispatch(), _without_stale_modes(), torch._C.DisableTorchFunction():
            return values[0].tracer.apply(op, args, kwargs or {}, values)


def _without_stale_modes() -> Any:
    """Reentrant dispatch restores the keys of the outermost op, though its dispatch mode may have been left since."""
    included, excluded = torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()
    if not torch._C._len_torch_dispatch_stack():
        included = included.remove(torch._C.DispatchKey.Python).remove(torch._C.DispatchKey.PythonTLSSnapshot)
    return torch._C._ForceDispatchKeyGuard(included, excluded)


class Tracer:
    """For scores at the given positions. `sum_terms` sums a step over all but the given dimensions, which it keeps."""

    def __init__(self, positions: Sequence[Tensor], sum_terms: Callable[[Step, Dims], Tensor] | None = None) -> None:
        self._shape, self._sum_terms = [len(each) for each in positions], sum_terms
        self._known: dict[Any, tuple[Any, Any]] = {}
        self._decomposing: set[Any] = set()
        self._rules = flex_rules.Rules(lambda number, dtype: self._cast(number, dtype)[0])
        self.product, self.grad = (self._computed((step,), torch.float32) for step in (PRODUCT, GRAD))
        self.positions = [self._holding(each, (dim,)) for dim, each in enumerate(positions)]
        for each in (self.product, self.grad, *self.positions):
            each.is_aliased = True

    def call(self, mod: Callable[..., Any], *arguments: Any) -> Any:
        """What the mod returns."""
        with TransformGetItemToIndex():
            return control_flow.for_device(mod)(*arguments)

    def step_for(self, value: Any, dtype: torch.dtype) -> Step:
        """A mod's result as bool or float32."""
        return self._cast(value, dtype)[0]

    def summed(self, term: Tensor) -> Tensor:
        """A captured tensor's gradient. Only that of a scalar may still be one score's part of it."""
        return self._total(term, ()).reshape(()) if isinstance(term, _Value) else term

    def apply(self, op: Any, args: Any, kwargs: Any, values: list[_Value]) -> Any:
        """One op. A mod's gradient repeats much of the mod, and then gets the same values."""
        if op._schema.is_mutable:
            return self._write(op, args, kwargs, values)
        if op.overloadpacket is torch.ops.flex_lib.zeros_and_scatter:
            return self._scatter(*args)
        if op.overloadpacket in _FILLS:
            return op(torch.empty(args[0].shape, dtype=args[0].dtype, device="tpu"), *args[1:], **kwargs)
        anew = functools.partial(self._apply_anew, op, args, kwargs, values)
        results = self._once([op, *kwargs, *pytree.tree_leaves((args, kwargs))], anew)
        results = pytree.tree_map_only(_Value, self._copy, results)
        for each in (*values, *pytree.tree_leaves(results)) if op.is_view else ():
            each.is_aliased = True
        return results

    def _once(self, parts: list[Any], compute: Callable[[], Any]) -> Any:
        """The parts' tensors are kept, so that no other takes their ids."""
        contents = [part for each in parts for part in _contents_of(each)]
        key = tuple(id(each) if isinstance(each, Tensor | Step) else repr(each) for each in contents)
        if key not in self._known:
            self._known[key] = contents, compute()
        return self._known[key][1]

    def _write(self, op: Any, args: Any, kwargs: Any, values: list[_Value]) -> _Value:
        """PyTorch's own gradients use in-place ops on their temporaries."""
        target, name = args[0], op.overloadpacket.__name__
        functional = getattr(getattr(aten, name[:-1], None), op._overloadname, None) if name.endswith("_") else None
        is_pointwise = torch.Tag.pointwise in op.tags or op.overloadpacket is aten.masked_fill_
        if not isinstance(target, _Value) or target.is_aliased or not is_pointwise or not functional:
            raise NotImplementedError(op)
        result = self.apply(functional, args, kwargs, values).to(target.dtype)
        target.held, target.dims, target.steps = result.held, result.dims, result.steps
        return target

    def _apply_anew(self, op: Any, args: Any, kwargs: Any, values: list[_Value]) -> Any:
        dims = _dims_of(values)
        if all(each.held is not None for each in values):
            if op is aten.index.Tensor and (part := self._part_of(*args)) is not None:
                return part
            if not {QUERY, KEY} <= set(dims) or (op is aten.index.Tensor and self._fits_in(args[0], dims)):
                return self._compute_outside(op, args, kwargs, values, dims)
        if op.overloadpacket in _COPIES or self._rules.has(op):
            return self._compute_within(op, args, kwargs)
        return self._decompose(op, args, kwargs)

    def _decompose(self, op: Any, args: Any, kwargs: Any) -> Any:
        """Some decompositions lead back to their own op."""
        if op in self._decomposing:
            raise NotImplementedError(op)
        self._decomposing.add(op)
        result = decomposition_table.get(op, op.decompose)(*args, **kwargs)
        self._decomposing.remove(op)
        if result is NotImplemented:
            raise NotImplementedError(op)
        return result

    def _part_of(self, source: Tensor, indices: Sequence[Tensor | None]) -> _Value | None:
        """A tensor that is indexed by the positions themselves needs no gather, which is slow on a TPU."""
        dims = [
            dim
            for index in indices
            for dim, position in enumerate(self.positions)
            if getattr(index, "held", None) is position.held
        ]
        if isinstance(source, _Value) or len(set(dims)) != len(indices) or source.device.type != "tpu":
            return None
        for place, dim in enumerate(dims):
            if source.shape[place] < self._shape[dim]:
                return None
            source = source.narrow(place, 0, self._shape[dim])
        order = sorted(range(len(dims)), key=dims.__getitem__)
        return self._holding(source.permute(*order, *range(len(dims), source.dim())), tuple(sorted(dims)))

    def _fits_in(self, source: Tensor, dims: Dims) -> bool:
        """An element for each query and key is held only where the user's own tensor is as large."""
        held = source.held if isinstance(source, _Value) else source
        return held is not None and math.prod(self._shape[dim] for dim in dims) <= held.numel()

    def _compute_outside(self, op: Any, args: Any, kwargs: Any, values: list[_Value], dims: Dims) -> Any:
        def for_one_score(*tensors: Tensor) -> Any:
            remaining = iter(tensors)
            own_args, own_kwargs = pytree.tree_map_only(_Value, lambda _: next(remaining), (args, kwargs))
            return op(*own_args, **own_kwargs)

        if not all("Tensor" in str(each.type) for each in op._schema.returns) or not op._schema.returns:
            raise NotImplementedError(op)
        function: Callable[..., Any] = for_one_score
        for dim in reversed(dims):
            function = torch.vmap(function, tuple(0 if dim in each.dims else None for each in values))
        results = function(*(each.held for each in values))
        return pytree.tree_map_only(Tensor, lambda each: self._holding(each, dims), results)

    def _compute_within(self, op: Any, args: Any, kwargs: Any) -> _Value:
        meta_args, meta_kwargs = pytree.tree_map_only(Tensor, _on_meta, (args, kwargs))
        result = op(*meta_args, **meta_kwargs | ({"device": "meta"} if "device" in kwargs else {}))
        if result.dim() or result.dtype not in flex_rules.DTYPES:
            raise NotImplementedError(op)
        if op.overloadpacket in _COPIES:
            return self._computed(self._cast(args[0], result.dtype), result.dtype)
        compares = result.dtype == torch.bool and op.overloadpacket in flex_rules.COMPARISONS
        dtype = torch.result_type(*meta_args) if compares else result.dtype

        def operand(x: Any, to: torch.dtype = dtype) -> flex_rules.Words:
            # PyTorch's arithmetic does not round a number to a half type, but its comparisons do.
            is_exact = not isinstance(x, Tensor) and not compares and to == torch.bfloat16
            return self._cast(x, torch.float32 if is_exact else to)

        steps = self._rules.apply(op, dtype, operand, args, kwargs)
        return self._computed(self._rules.cast(steps, flex_rules.widened(result.dtype), result.dtype), result.dtype)

    def _cast(self, x: Any, dtype: torch.dtype) -> flex_rules.Words:
        if (isinstance(x, Tensor) and x.dim()) or dtype == torch.float64 or dtype.is_complex:
            raise NotImplementedError("a kernel computes on real scalars of 32 bits")
        if isinstance(x, _Value) and x.held is None:
            return self._rules.cast(x.steps, x.dtype, dtype)
        steps: flex_rules.Words = self._once([x, dtype], functools.partial(self._as_inputs, x, dtype))
        return steps

    def _as_inputs(self, x: Any, dtype: torch.dtype) -> flex_rules.Words:
        if not isinstance(x, Tensor):
            x = torch.tensor(x, dtype=torch.float64 if isinstance(x, float) else None, device="cpu").to(dtype)
        tensor = self._over_scores(x).to(dtype)
        if dtype == torch.int64:
            return Step("input", tensor=(tensor >> 32).int()), Step("input", tensor=tensor.int())
        return (Step("input", tensor=tensor.to(dtype if dtype == torch.bfloat16 else flex_rules.widened(dtype))),)

    def _over_scores(self, x: Tensor) -> Tensor:
        """A scalar that is not computed within the kernel, with the four dimensions of the scores."""
        if isinstance(x, _Value):
            if x.held is None or x.dim():
                raise NotImplementedError("an index depends on the score, or on both positions")
            return x.held.reshape([size if dim in x.dims else 1 for dim, size in enumerate(self._shape)])
        tensor: Tensor = control_flow.on_device(x)
        return tensor.reshape(1, 1, 1, 1)

    def _scatter(self, shape: Sequence[int], indices: Sequence[Tensor], terms: Tensor) -> Tensor:
        """The gradient of a captured tensor that the mod indexes."""
        if any(each.dim() for each in indices):
            raise NotImplementedError("an index is not a scalar")
        places = tuple(self._over_scores(each) for each in indices)
        sums = self._total(terms, _dims_of([each for each in indices if isinstance(each, _Value)]))
        result = sums.new_zeros(shape).index_put(places, sums, accumulate=True) if places else sums.reshape(shape)
        return result.to(terms.dtype)

    def _total(self, terms: Tensor, dims: Dims) -> Tensor:
        if self._sum_terms is None:
            raise NotImplementedError("only a gradient may sum over scores")
        step = self.step_for(terms, torch.float32)
        if QUERY in dims or KEY in dims:
            return self._sum_terms(step, dims)
        return self._sum_terms(step, (*dims, QUERY)).sum(QUERY, keepdim=True)

    def _new_value(self, shape: Sequence[int], dtype: torch.dtype) -> _Value:
        value: _Value = Tensor._make_wrapper_subclass(_Value, shape, dtype=dtype, device=torch.device("tpu", 0))
        value.tracer, value.held, value.dims, value.steps, value.is_aliased = self, None, (), (), False
        return value

    def _copy(self, value: _Value) -> _Value:
        return self._computed(value.steps, value.dtype) if value.held is None else self._holding(value.held, value.dims)

    def _holding(self, held: Tensor, dims: Dims) -> _Value:
        value = self._new_value(held.shape[len(dims) :], held.dtype)
        value.held, value.dims = held, dims
        return value

    def _computed(self, steps: flex_rules.Words, dtype: torch.dtype) -> _Value:
        value = self._new_value((), dtype)
        value.steps = steps
        return value


def _contents_of(x: Any) -> tuple[Any, ...]:
    """What may differ between two uses of it."""
    if isinstance(x, _Value):
        return x.held, *x.steps, x.dtype
    return (x, x._version) if isinstance(x, Tensor) and not x.is_inference() else (x,)


def _dims_of(values: Sequence[_Value]) -> Dims:
    return tuple(sorted({dim for each in values for dim in each.dims}))


def _on_meta(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
