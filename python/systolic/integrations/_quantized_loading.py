"""Loads quantized weights through a server's own code for unquantized ones.

The server builds its model as if nothing were quantized, but the matrices that could be packed are put on the host,
where they take no memory until they are written. Its loader then gets each quantized layer as one `weight`: a tensor
without data, which it renames, shards and copies into part of a fused parameter as it would any other. Those copies
are noted instead of done, and a parameter that they cover is replaced by a `PackedWeight`.

So the checkpoint alone says what is quantized. Whatever else a loader does with such a tensor gets its dequantized
values, which costs memory, but is never wrong.
"""

import collections
import dataclasses
import logging
import re
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from systolic.integrations._quantized_formats import CODE_NAMES, OTHER_NAMES, Scheme, StoredMatrix, refusal
from systolic.integrations._quantized_weights import Matrix, PackedWeight, quantize
from systolic.integrations._serving import upload

Named = Iterable[tuple[str, Tensor]]

NO_UPDATES = str(refusal("updating quantized weights", "start the server again on the new checkpoint"))
# The other formats bypass the model's loader, or use a tensor's memory again for the next one.
_LOAD_FORMATS = ("auto", "hf", "safetensors", "pt")
_CODE_DTYPES = (torch.int8, torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
# Activations are never rounded, so nothing needs the scales that would round them.
_ACTIVATION_NAMES = (
    *("input_scale", "input_zero_point", "output_scale", "output_zero_point", "activation_scale"),
    *("q_scale", "prob_scale", "q_zero_point", "k_zero_point", "v_zero_point"),
)
_CACHE_NAMES = ("k_scale", "v_scale", "kv_scale")
_HOST = torch.device("cpu")
_PACKABLE_NAMES = ("weight", "w13_weight", "w2_weight")


@dataclasses.dataclass(frozen=True)
class Server:
    """What differs between servers."""

    # The linear layers and experts that multiply by nothing but their `quant_method`. A router is not among them.
    layers: tuple[type, ...]
    attention_layers: tuple[type, ...]
    # Gives one of those the checkpoint's scales for its keys and its values, which a cache in FP8 divides them by.
    set_cache_scales: Callable[[Any, float, float], None]
    logger: logging.Logger


def check_load_format(name: str) -> None:
    if name not in _LOAD_FORMATS:
        raise refusal(f"quantized weights with --load-format {name}", "leave that out")


def build(construct: Callable[[], Any], scheme: Scheme | None, server: Server, dtype: torch.dtype) -> Any:
    """Constructs a model, whose `load_weights` then takes a checkpoint of the scheme."""
    if scheme is None:
        model = construct()
        load_unquantized = model.load_weights
        model.load_weights = lambda weights, *rest, **keywords: load_unquantized(
            _unquantized(weights), *rest, **keywords
        )
        return model

    loader = _Loader(scheme, server, dtype)
    with torch.nn.modules.module.register_module_parameter_registration_hook(loader.hold_back):
        model = construct()
    load_weights = model.load_weights

    def load_once(weights: Named) -> object:
        model.load_weights = _refuse_update
        return loader.load(model, load_weights, weights)

    model.load_weights = load_once
    return model


def _refuse_update(*_arguments: object, **_keywords: object) -> None:
    raise ValueError(NO_UPDATES)


def _number_in(name: str) -> str | None:
    """That of the decoder layer, which is all that the checkpoint's name and the server's are sure to share."""
    found = re.search(r"\.(\d+)\.", name)
    return found[1] if found else None


def _holds_codes(name: str, tensor: Tensor) -> bool:
    return tensor.dtype in _CODE_DTYPES or (name.rpartition(".")[2] in CODE_NAMES and not tensor.is_floating_point())


def _unquantized(weights: Named) -> Iterator[tuple[str, Tensor]]:
    """A loader would take codes for weights, and skip the scales as unknown."""
    for name, tensor in weights:
        if _holds_codes(name, tensor):
            raise refusal(
                f"the quantized {name} in a model that was started as unquantized",
                "start the server on a checkpoint whose config.json has its quantization_config",
            )
        yield name, tensor


class _LinearMethod:
    """A `quant_method` for either server."""

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        product: Tensor = layer.weight(x)
        return product if bias is None else product + bias

    def process_weights_after_loading(self, layer: object) -> None:
        """They are ready."""


class _Parameter:
    """One that may be packed, and the parts that have been copied into it, by their first rows."""

    def __init__(self, layer: torch.nn.Module, name: str, parameter: Tensor) -> None:
        self.layer, self.name, self.tensor = layer, name, parameter
        self._is_transposed = not parameter.is_contiguous()
        # Some layers count on zeros in their padding. NumPy's, unlike PyTorch's, touch no page.
        zeros = torch.from_numpy(np.zeros(parameter.nbytes, np.uint8))
        parameter.data = zeros.view(parameter.dtype).view(parameter.shape)
        self.parts: dict[int, Matrix] = {}
        self.missing = parameter.numel()
        self.packed: PackedWeight | None = None

    def add(self, row: int, part: Matrix) -> None:
        """Packs as soon as it can, so that the host holds few layers' codes at a time."""
        if self.packed is not None or row in self.parts:
            raise refusal(f"a checkpoint that gives part of a {type(self.layer).__name__} twice")
        self.parts[row] = part
        self.missing -= part.codes.numel()
        if self.missing:
            return
        experts = collections.defaultdict(list)
        for start in sorted(self.parts):
            experts[start // self.tensor.shape[-2]].append(self.parts[start])
        if len({tuple((len(each.codes), each.form) for each in parts) for parts in experts.values()}) == 1:
            self.packed = PackedWeight(list(experts.values()), self.tensor.shape, self.tensor.dtype)
            self.parts = {}

    def finish(self) -> None:
        if self.packed is not None:
            delattr(self.layer, self.name)
            setattr(self.layer, self.name, self.packed)
            if self.name == "weight":
                self.layer.quant_method = _LinearMethod()  # type: ignore[assignment]
            return
        rows = self.tensor.data.flatten(0, -2)
        for start, part in self.parts.items():
            rows[start : start + len(part.codes)] = part.dequantized()
        data = self.tensor.data
        self.tensor.data = upload(data.mT.contiguous()).mT if self._is_transposed else upload(data)


class _Loader:
    def __init__(self, scheme: Scheme, server: Server, dtype: torch.dtype) -> None:
        self._scheme, self._server, self._dtype = scheme, server, dtype
        self._held: list[tuple[torch.nn.Module, str]] = []
        # By the addresses of their storages.
        self._parameters: dict[int, _Parameter] = {}
        self._cache_scales: dict[str | None, dict[str, float]] = collections.defaultdict(dict)
        # Some of SGLang's models copy on several threads.
        self._lock = threading.Lock()

    def hold_back(self, layer: torch.nn.Module, name: str, parameter: Tensor) -> None:
        """Unquantized, the model may not fit in the device."""
        is_packable = isinstance(layer, self._server.layers) and name in _PACKABLE_NAMES
        if is_packable and parameter.device.type == "tpu" and parameter.numel():
            parameter.data = torch.empty(parameter.shape, dtype=parameter.dtype, device=_HOST)
            self._held.append((layer, name))

    def load(self, model: torch.nn.Module, load_weights: Callable[[Named], object], weights: Named) -> object:
        names = {layer: name for name, layer in model.named_modules()}
        for layer, name in dict.fromkeys(self._held):
            parameter = _Parameter(layer, name, getattr(layer, name))
            # Latent attention multiplies by the halves of this matrix separately, a head at a time.
            if names.get(layer, "").endswith("kv_b_proj"):
                parameter.finish()
            else:
                self._parameters[parameter.tensor.data_ptr()] = parameter
        loaded = load_weights(self._merged(weights))
        packed = [each.packed for each in self._parameters.values() if each.packed is not None]
        self._server.logger.info(
            "%d of %d matrices and sets of experts are packed, in %.1f MiB. Activations stay in %s",
            len(packed),
            len(self._parameters),
            sum(part.nbytes for weight in packed for part in weight.parts) / 2**20,
            self._dtype,
        )
        while self._parameters:
            self._parameters.popitem()[1].finish()
        for layer, name in names.items():
            if isinstance(layer, self._server.attention_layers) and (scales := self._cache_scales[_number_in(name)]):
                both = scales.get("kv_scale", 1.0)
                self._server.set_cache_scales(layer, scales.get("k_scale", both), scales.get("v_scale", both))
        return loaded

    def _merged(self, weights: Named) -> Iterator[tuple[str, Tensor]]:
        """A layer's tensors may be in several files, so these come last. Until then they are only mapped."""
        layers: dict[str, dict[str, Tensor]] = collections.defaultdict(dict)
        for name, tensor in weights:
            layer, _, kind = name.rpartition(".")
            if kind in OTHER_NAMES or _holds_codes(name, tensor):
                layers[layer][kind] = tensor
            elif kind in _CACHE_NAMES:
                # Of scales for each head, the largest keeps every head in range. One that was never calibrated is 0.
                self._cache_scales[_number_in(name)][kind] = float(tensor.max()) or 1.0
            elif self._scheme.rounding and tensor.dim() >= 2 and tensor.is_floating_point():
                yield name, _Weight(torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"), _Source(tensor), self)
            elif kind not in _ACTIVATION_NAMES:
                yield name, tensor
        for layer in sorted(layers):
            stored = StoredMatrix(layer, layers.pop(layer), self._scheme)
            view = torch.empty(stored.shape, dtype=self._dtype, device="meta")
            yield f"{layer}.weight", _Weight(view, _Source(stored), self)

    def note_copy(self, destination: Tensor, weight: "_Weight") -> bool:
        """False unless it fills whole rows of a parameter that may be packed."""
        parameter = self._parameters.get(destination.untyped_storage().data_ptr())
        if parameter is None or destination.shape != weight.shape or not destination.numel():
            return False
        if destination.dim() == 3:
            for matrix, part in zip(destination, weight, strict=True):
                matrix.copy_(part)
            return True
        shape, rounding = parameter.tensor.shape, self._scheme.rounding
        if destination.shape[1:] != shape[-1:] or not destination.is_contiguous():
            return False
        if not weight.source.is_quantized and rounding and (len(shape) > 2 or not rounding.is_for_experts_only):
            found: Matrix | None = quantize(weight.dequantized(), rounding.dtype, rounding.block)
        else:
            found = weight.source.window(weight.window)
        if found is not None:
            with self._lock:
                parameter.add(int(destination.storage_offset()) // shape[-1], found)
        return found is not None


class _Source:
    """What a `_Weight` and its views stand for."""

    def __init__(self, stored: StoredMatrix | Tensor) -> None:
        self._stored: StoredMatrix | Matrix | Tensor = stored
        self.is_quantized = not isinstance(stored, Tensor)

    def _read(self) -> Matrix | Tensor:
        stored = self._stored
        self._stored = found = stored.read() if isinstance(stored, StoredMatrix) else stored
        return found

    def values(self, view: Tensor) -> Tensor:
        found = self._read()
        whole = (found.dequantized() if isinstance(found, Matrix) else found).contiguous()
        return whole.as_strided(view.shape, view.stride(), whole.storage_offset() + view.storage_offset()).to(
            view.dtype
        )

    def window(self, view: Tensor) -> Matrix | None:
        """None unless the view is a range of rows and a range of columns."""
        found = self._read()
        if not isinstance(found, Matrix):
            return None
        width = found.codes.shape[1]
        row, column = divmod(int(view.storage_offset()), width)
        if view.stride() != (width, 1) or column + view.shape[1] > width:
            return None
        return found[row : row + view.shape[0], column : column + view.shape[1]]


class _Weight(Tensor):
    """A view of a checkpoint's weight, whose place in it is that of `window`, a meta tensor."""

    window: Tensor
    source: _Source
    loader: _Loader

    def __new__(cls, window: Tensor, source: _Source, loader: _Loader) -> "_Weight":
        self: _Weight = Tensor._make_wrapper_subclass(
            cls, window.shape, window.stride(), window.storage_offset(), dtype=window.dtype, device=_HOST
        )
        self.window, self.source, self.loader = window, source, loader
        return self

    def dequantized(self) -> Tensor:
        return self.source.values(self.window)

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, kwargs = args[0], kwargs or {}
        if isinstance(first, cls):
            if op._schema.is_mutable:
                raise refusal(f"quantization of a model whose loader changes weights in place, by {op}")
            if op is torch.ops.aten.clone.default:
                return cls(first.window, first.source, first.loader)
            if op.is_view and op is not torch.ops.aten.view.dtype:
                views = op(first.window, *args[1:], **kwargs)
                return tree_map_only(Tensor, lambda view: cls(view, first.source, first.loader), views)
        elif op is torch.ops.aten.copy_.default and args[1].loader.note_copy(first, args[1]):
            return first
        args, kwargs = tree_map_only(cls, cls.dequantized, (args, kwargs))
        return op(*args, **kwargs)
