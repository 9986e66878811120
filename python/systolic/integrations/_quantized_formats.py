"""How checkpoints describe and store quantized weights: FP8, compressed-tensors, AWQ and GPTQ."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from systolic.integrations._quantized_weights import Matrix

# Rows and columns that share a scale. None is a whole side.
Block = tuple[int | None, int | None]
_PER_TENSOR, _PER_CHANNEL = (None, None), (1, None)
_FLOAT8 = torch.float8_e4m3fn
_OTHER_CHECKPOINT = (
    "serve a copy in bfloat16 or FP8, or in 4-bit or 8-bit integers from compressed-tensors, AWQ or GPTQ"
)

# A layer's weight is stored as the tensors of these names, of which the first three hold codes.
CODE_NAMES = ("weight", "weight_packed", "qweight")
OTHER_NAMES = (
    *("weight_scale", "weight_scale_inv", "weight_zero_point", "weight_g_idx", "weight_shape"),
    *("scales", "qzeros", "g_idx"),
)


def refusal(feature: str, fix: str = _OTHER_CHECKPOINT) -> ValueError:
    return ValueError(f"Systolic does not support {feature}; {fix}")


@dataclasses.dataclass(frozen=True)
class Rounding:
    """How to quantize an unquantized checkpoint as it loads."""

    dtype: torch.dtype
    block: Block = _PER_CHANNEL
    is_for_experts_only: bool = False


# By the servers' names for them, in --quantization.
_ROUNDINGS = {
    **dict.fromkeys(["fp8", "fp8_per_channel", "w8a8_fp8"], Rounding(_FLOAT8)),
    "fp8_per_tensor": Rounding(_FLOAT8, _PER_TENSOR),
    "fp8_per_block": Rounding(_FLOAT8, (128, 128)),
    "w8a8_int8": Rounding(torch.int8),
    **dict.fromkeys(["experts_int8", "int8_per_channel_weight_only"], Rounding(torch.int8, is_for_experts_only=True)),
}
# These only choose among a GPU's kernels for what the checkpoint holds.
_KERNELS = ("auto_awq", "awq_marlin", "auto_gptq", "gptq_marlin", "moe_wna16", "w8a8_fp8", "w8a8_int8")


@dataclasses.dataclass(frozen=True)
class Scheme:
    """What a checkpoint's tensors do not tell. They do tell which layers are quantized, and to how many bits."""

    method: str
    blocks: frozenset[Block] = frozenset()
    bits: frozenset[int] = frozenset([8])
    needs_zero_points: bool = False
    needs_groups: bool = False
    rounding: Rounding | None = None


def scheme_of(name: str | None, hf_config: Any) -> Scheme | None:
    """From the server's name for the method, and the model's configuration. It raises for what cannot be served."""
    places = [(hf_config, "quantization_config"), (getattr(hf_config, "text_config", None), "quantization_config")]
    found = (getattr(owner, key, None) for owner, key in [*places, (hf_config, "compression_config")])
    config = next(filter(None, found), None)
    if config is None:
        if name is None:
            return None
        if name not in _ROUNDINGS:
            raise refusal(
                f"{name} quantization without a quantization_config in config.json",
                "give --quantization fp8 for an unquantized checkpoint, or else add that entry",
            )
        return Scheme(name, rounding=_ROUNDINGS[name])
    config = config if isinstance(config, Mapping) else config.to_dict()
    method = str(config.get("quant_method")).lower().replace("compressed_tensors", "compressed-tensors")
    if method not in _READERS:
        raise refusal(f"{method} quantization")
    if name not in (None, method, config["quant_method"], *_KERNELS):
        raise refusal(f"{name} quantization of a checkpoint in {method}", "leave out --quantization")
    return _READERS[method](config)


def _require(what: str, value: object, *allowed: object) -> None:
    if value not in allowed:
        raise refusal(f"quantization whose {what} is {value!r}")


def _groups_of(size: int | None) -> Block:
    return (1, size) if size and size > 0 else _PER_CHANNEL


def _fp8_scheme(config: Mapping[str, Any]) -> Scheme:
    block = config.get("weight_block_size")
    return Scheme("fp8", frozenset([(block[0], block[1])] if block else []))


def _awq_scheme(config: Mapping[str, Any]) -> Scheme:
    _require("number of bits", config.get("bits", config.get("w_bit")), 4)
    for key in ("version", "format", "checkpoint_format"):
        _require(key, str(config.get(key) or "gemm").lower(), "gemm")
    if config.get("backend") == "llm-awq":
        raise refusal("the layout of llm-awq")
    block = _groups_of(config.get("group_size", config.get("q_group_size")))
    return Scheme("awq", frozenset([block]), frozenset([4]))


def _gptq_scheme(config: Mapping[str, Any]) -> Scheme:
    layout = "marlin" if config.get("is_marlin_format") else config.get("checkpoint_format") or config.get("format")
    _require("checkpoint_format", layout, None, "gptq", "gptq_v2")
    _require("pack_dtype", config.get("pack_dtype"), None, "int32")
    for key in ("adapter", "rotation"):
        _require(key, config.get(key) or None, None)
    # GPTQModel's `dynamic` gives some layers other settings.
    settings = [config, *({**config, **(each or {})} for each in (config.get("dynamic") or {}).values())]
    for each in settings:
        _require("number of bits", each.get("bits"), 4, 8)
    return Scheme(
        layout or "gptq",
        frozenset(_groups_of(each.get("group_size")) for each in settings),
        frozenset(each["bits"] for each in settings),
        needs_groups=all(each.get("desc_act") and not each.get("static_groups") for each in settings),
    )


def _compressed_tensors_scheme(config: Mapping[str, Any]) -> Scheme:
    if config.get("transform_config"):
        raise refusal("quantization with transforms, such as SpinQuant's and QuIP's")
    _require("sparse format", (config.get("sparsity_config") or {}).get("format"), None, "dense")
    blocks: set[Block] = set()
    groups = [group for group in (config.get("config_groups") or {}).values() if group.get("weights")]
    for group in groups:
        weights, formats = group["weights"], ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")
        _require("format", group.get("format") or config.get("format"), *formats, "mixed-precision")
        kind = weights.get("type", "int"), weights.get("num_bits", 8)
        _require("type of weights", kind, ("int", 4), ("int", 8), ("float", 8))
        _require("strategy", weights.get("strategy"), None, "tensor", "channel", "group", "block")
        block = weights.get("block_structure")
        sides = block.split("x") if isinstance(block, str) else block
        blocks.add((int(sides[0]), int(sides[1])) if sides else _groups_of(weights.get("group_size")))
    settings = [group["weights"] for group in groups]
    return Scheme(
        "compressed-tensors",
        frozenset(blocks),
        frozenset(each.get("num_bits", 8) for each in settings),
        needs_zero_points=not any(each.get("symmetric", True) for each in settings),
        needs_groups=all(each.get("actorder") in ("group", "dynamic", True) for each in settings),
    )


_READERS = {
    "fp8": _fp8_scheme,
    "awq": _awq_scheme,
    "gptq": _gptq_scheme,
    "compressed-tensors": _compressed_tensors_scheme,
}


class StoredMatrix:
    """One layer's tensors in a checkpoint. Its shape is known at once, and the rest is read if a rank needs it."""

    def __init__(self, layer: str, tensors: Mapping[str, Tensor], scheme: Scheme) -> None:
        self._layer, self._tensors, self._scheme = layer, tensors, scheme
        codes = self._get(*CODE_NAMES)
        self._check(codes.dim() == 2, "its codes are no matrix")
        if "weight_packed" in tensors:
            rows, columns = self._get("weight_shape").tolist()
            self._bits = self._bits_for(codes.shape[1], columns)
        elif "qweight" in tensors:
            rows = self._get("scales").shape[-1]
            self._bits = self._bits_for(self._get("qzeros").shape[-1], rows)
            columns = len(codes) if scheme.method == "awq" else len(codes) * 32 // self._bits
        else:
            (rows, columns), self._bits = codes.shape, 8
        self.shape = rows, columns

    def read(self) -> Matrix:
        codes, scales, zero_points, groups = self._as_gptq() if "qweight" in self._tensors else self._as_scaled()
        self._check(codes.shape == self.shape, f"its codes are {list(codes.shape)}, and not {list(self.shape)}")
        self._check(scales.is_floating_point(), f"its scales are {scales.dtype}")
        scales = (scales.float() if scales.element_size() == 1 else scales).reshape(len(torch.atleast_1d(scales)), -1)
        height, width = self._block_for(scales.shape)
        rows = torch.arange(self.shape[0]) // height
        if zero_points is not None:
            zero_points = zero_points.to(torch.int8).reshape(scales.shape)[rows] if zero_points.float().any() else None
        bits = self._bits
        if self._scheme.bits == {4} and codes.dtype == torch.int8 and codes.min() >= -8 and codes.max() < 8:
            # The format int-quantized spends a byte on each.
            bits = 4
        return Matrix(codes, bits, scales[rows], zero_points, self._groups(groups, width, scales.shape[1]))

    def _as_scaled(self) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
        """In spite of its name, weight_scale_inv multiplies the codes too."""
        scales, zero_points = self._get("weight_scale", "weight_scale_inv"), self._tensors.get("weight_zero_point")
        self._check(zero_points is not None or not self._scheme.needs_zero_points, "it has no weight_zero_point")
        if "weight_packed" in self._tensors:
            codes = self._unpack(self._get("weight_packed"))[:, : self.shape[1]]
            if zero_points is not None and zero_points.dtype == torch.int32:
                zero_points = self._unpack(zero_points.T).T[: len(scales)]
        else:
            codes = self._get("weight")
            allowed = (_FLOAT8, torch.float8_e5m2, *([] if self._scheme.method == "fp8" else [torch.int8]))
            self._check(codes.dtype in allowed, f"its codes are {codes.dtype}")
        return codes, scales, zero_points, self._tensors.get("weight_g_idx")

    def _as_gptq(self) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
        """AWQ's tensors have the same names. Both store [inputs, outputs], but pack their codes along other sides."""
        words, zeros, scales = self._get("qweight"), self._get("qzeros"), self._get("scales").T
        if self._scheme.method == "awq":
            # A word holds the even ones of eight outputs, and then the odd ones.
            codes, zeros = (self._unpack(each).unflatten(1, (-1, 2, 4)).mT.flatten(1).T for each in (words, zeros))
            return codes, scales, zeros, None
        self._check(self._scheme.method in ("gptq", "gptq_v2"), "it has a qweight")
        if self._scheme.method == "gptq":
            # Each zero point is stored less one. GPTQModel subtracts from whole words, so a 0 borrows from the next.
            zeros = zeros + (2**32 - 1) // (2**self._bits - 1)
        return self._unpack(words.T), scales, self._unpack(zeros).T, self._tensors.get("g_idx")

    def _unpack(self, words: Tensor) -> Tensor:
        """Each row's words hold unsigned codes, from the lowest bits up. The results are signed."""
        self._check(words.dtype == torch.int32, f"its packed tensors are {words.dtype}")
        codes = words.clone(memory_format=torch.contiguous_format).flatten().view(torch.uint8)
        if self._bits == 4:
            codes = torch.stack([codes & 15, codes >> 4], 1)
        return codes.sub(1 << self._bits - 1).view(torch.int8).view(len(words), -1)

    def _bits_for(self, words: int, codes: int) -> int:
        found = [bits for bits in self._scheme.bits if math.ceil(codes * bits / 32) == words]
        self._check(len(found) == 1, f"{words} words hold {codes} codes")
        return found[0]

    def _block_for(self, shape: torch.Size) -> tuple[int, int]:
        rows, columns = self.shape
        blocks = (*self._scheme.blocks, _PER_TENSOR, _PER_CHANNEL)
        sides = {(min(height or rows, rows), min(width or columns, columns)) for height, width in blocks}
        found = [(h, w) for h, w in sides if (math.ceil(rows / h), math.ceil(columns / w)) == shape]
        self._check(len(found) == 1, f"a matrix of {list(self.shape)} has {list(shape)} scales")
        return found[0]

    def _groups(self, stored: Tensor | None, width: int, count: int) -> Tensor | int:
        """With activation order, the columns of a group lie anywhere."""
        if count == 1:
            return width
        # compressed-tensors fills one that it never used with -1.
        if stored is None or (stored == -1).all():
            self._check(not self._scheme.needs_groups, "it has no g_idx")
            return width
        is_valid = stored.shape == self.shape[1:] and stored.min() >= 0 and stored.max() < count
        self._check(bool(is_valid), "its g_idx does not give each column a group")
        # Where the scheme has an order, experts that happen to have none must still have the form of the others.
        is_plain = not self._scheme.needs_groups and (stored == torch.arange(len(stored)) // width).all()
        return width if is_plain else stored.long()

    def _get(self, *names: str) -> Tensor:
        found = [self._tensors[name] for name in names if name in self._tensors]
        self._check(len(found) == 1, f"beside {', '.join(sorted(self._tensors))} it needs one {' or '.join(names)}")
        return found[0]

    def _check(self, holds: bool, otherwise: str) -> None:
        if not holds:
            raise refusal(f"the way in which {self._layer} is stored for {self._scheme.method}: {otherwise}")
