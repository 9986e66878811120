"""Writes quantized checkpoints in the formats that are published, for the tests of both servers.

A format is a `quantization_config` and a function of a layer's name and weight, which gives the layer's tensors and
the weight that they stand for. compressed-tensors writes and reads its own. vllm/test_quantized_formats.py checks the
others' packing against vLLM's.
"""

import json
import re
from importlib.metadata import version
from pathlib import Path

import torch
import torch.nn.functional as F
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32
from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tests.integrations.vllm.models import MIXTURES, save_mixture, save_tiny
from tests.support import donors_in

FLOAT8 = torch.float8_e4m3fn
# No side is a multiple of 128, and two ranks each get four and a half groups of 32 of the MLP's features.
SIZES = {"hidden_size": 160, "intermediate_size": 288, "head_dim": 40}
AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]


def block_extremes(weight, height, width):
    padded = F.pad(weight, (0, -weight.shape[1] % width, 0, -len(weight) % height))
    blocks = padded.unflatten(1, (-1, width)).unflatten(0, (-1, height))
    return blocks.amin((1, 3)), blocks.amax((1, 3))


def shuffled_groups(columns, size):
    """Each call gives another order, even for the parts of one fused projection."""
    return (torch.randperm(columns) // size).int()


def fp8(block=None):
    """With a block, as DeepSeek and Qwen publish it. Without, as AutoFP8 does, with a scale for the activations."""

    def write(_name, weight):
        height, width = block or weight.shape
        low, high = block_extremes(weight, height, width)
        scales = high.maximum(-low) / 448
        each = scales.repeat_interleave(height, 0).repeat_interleave(width, 1)[: len(weight), : weight.shape[1]]
        codes = (weight / each).to(FLOAT8)
        rest = (
            {"weight_scale_inv": scales} if block else {"weight_scale": scales[0, 0], "input_scale": scales[0, 0] * 9}
        )
        return {"weight": codes, **rest}, codes.float() * each

    config = {"activation_scheme": "dynamic", "weight_block_size": block} if block else {"activation_scheme": "static"}
    return {"quant_method": "fp8", **config}, write


def packed(codes, bits):
    """Along the rows, from the lowest bits up."""
    return (codes.long().unflatten(1, (-1, 32 // bits)) << torch.arange(0, 32, bits)).sum(2).int()


def packed_for_awq(codes):
    return packed(codes.unflatten(1, (-1, 8))[..., AWQ_ORDER].flatten(1), 4)


def unsigned(weight, bits, groups, is_symmetric):
    """Codes, scales, zero points and the weight. The first three are transposed, as AWQ and GPTQ have them."""
    members = [weight[:, groups == group] for group in range(groups.max() + 1)]
    low, high = torch.stack([each.amin(1) for each in members]), torch.stack([each.amax(1) for each in members])
    low, high = (-high.maximum(-low), high.maximum(-low)) if is_symmetric else (low.clamp(max=0), high.clamp(min=0))
    scales = ((high - low) / (2**bits - 1)).half()
    zeros = torch.full(scales.shape, 2 ** (bits - 1)) if is_symmetric else (-low / scales).round().clamp(0, 2**bits - 1)
    codes = ((weight.T / scales[groups]).round() + zeros[groups]).clamp(0, 2**bits - 1)
    return codes.int(), scales, zeros.int(), ((codes - zeros[groups]) * scales[groups]).T


def awq(size=32):
    def write(_name, weight):
        codes, scales, zeros, values = unsigned(weight, 4, torch.arange(weight.shape[1]) // size, is_symmetric=False)
        return {"qweight": packed_for_awq(codes), "qzeros": packed_for_awq(zeros), "scales": scales}, values

    return {"quant_method": "awq", "bits": 4, "group_size": size, "zero_point": True, "version": "gemm"}, write


def gptq(bits=4, size=32, sym=True, desc_act=False, layout="gptq"):
    def write(_name, weight):
        columns = weight.shape[1]
        groups = shuffled_groups(columns, size) if desc_act else torch.arange(columns) // (size % (columns + 1))
        codes, scales, zeros, values = unsigned(weight, bits, groups, sym)
        ones = packed(torch.ones_like(zeros), bits) * (layout == "gptq")
        tensors = {"qweight": packed(codes.T, bits).T, "qzeros": packed(zeros, bits) - ones, "scales": scales}
        return tensors | {"g_idx": groups.int()}, values

    config = {"bits": bits, "group_size": size, "sym": sym, "desc_act": desc_act, "checkpoint_format": layout}
    return {"quant_method": "gptq", **config}, write


SCHEMES = {
    "w4": ("pack-quantized", {"num_bits": 4, "group_size": 32}),
    "w4 zero points": ("pack-quantized", {"num_bits": 4, "group_size": 16, "symmetric": False}),
    "w4 order": ("pack-quantized", {"num_bits": 4, "group_size": 32, "symmetric": False, "actorder": "group"}),
    "w8 packed": ("pack-quantized", {"strategy": "channel", "symmetric": False}),
    "w4 in bytes": ("int-quantized", {"num_bits": 4, "group_size": 32}),
    "int8": ("int-quantized", {"strategy": "channel"}),
    "fp8 tensor": ("float-quantized", {"type": "float", "strategy": "tensor"}),
    "fp8 channel": ("float-quantized", {"type": "float", "strategy": "channel"}),
    "fp8 block": ("float-quantized", {"type": "float", "strategy": "block", "block_structure": [128, 128]}),
}


def compressed_tensors(default, **others):
    """Each is a key of SCHEMES. The others are for the layers of those names, of which None leaves one unquantized."""

    def scheme_of(targets, key):
        layout, weights = SCHEMES[key]
        inputs = None if layout == "pack-quantized" else QuantizationArgs(type=weights.get("type", "int"))
        # compressed-tensors 0.20 refuses to write an order of activations, which published checkpoints still have.
        settings = QuantizationArgs(**weights | {"actorder": None})
        settings = settings.model_copy(update={"actorder": weights.get("actorder")})
        return QuantizationScheme(targets=targets, weights=settings, input_activations=inputs, format=layout)

    schemes = {name: key and scheme_of([f"re:.*{name}$"], key) for name, key in others.items()}
    schemes[""] = scheme_of(["Linear"], default)

    def write(name, weight):
        if not (scheme := schemes.get(name.rpartition(".")[2], schemes[""])):
            return {"weight": weight}, weight
        settings, (rows, columns) = scheme.weights, weight.shape
        block = settings.block_structure or (
            rows if settings.strategy == "tensor" else 1,
            settings.group_size or columns,
        )
        tensors = {"weight_g_idx": shuffled_groups(columns, block[1])} if settings.actorder else {}
        ordered = weight[:, tensors["weight_g_idx"].argsort()] if tensors else weight
        extremes = [each[0] if settings.strategy == "tensor" else each for each in block_extremes(ordered, *block)]
        tensors["weight_scale"], tensors["weight_zero_point"] = calculate_qparams(*extremes, settings)
        if scheme.input_activations:
            tensors["input_scale"] = torch.tensor([0.3])
        compressor = BaseCompressor.get_value_from_registry(SCHEMES[others.get(name.rpartition(".")[2], default)][0])
        if settings.actorder and version("compressed-tensors") >= "0.20":
            return _compress_in_order(compressor, ordered, tensors, scheme)
        stored = compressor.compress({"weight": weight, **tensors}, scheme)
        if settings.strategy == "block":
            # The package would guess the block's size from the shapes, which fails where the last one is short.
            each = stored["weight_scale"].repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
            return stored, stored["weight"].float() * each[:rows, :columns]
        return stored, compressor.decompress(stored, scheme)["weight"]

    config = QuantizationConfig(
        config_groups={f"group_{i}": scheme for i, scheme in enumerate(filter(None, schemes.values()))},
        format="mixed-precision" if others else SCHEMES[default][0],
        quantization_status="compressed",
        ignore=["lm_head", *(f"re:.*{name}$" for name, key in others.items() if not key)],
    )
    return config.model_dump(mode="json"), write


def _compress_in_order(compressor, ordered, tensors, scheme):
    """The package compresses the columns group by group, and they are then put back in their places."""
    groups, bits = tensors.pop("weight_g_idx"), scheme.weights.num_bits
    stored, places = compressor.compress({"weight": ordered, **tensors}, scheme), groups.argsort().argsort()
    packed = pack_to_int32(unpack_from_int32(stored["weight_packed"], bits, ordered.shape)[:, places], bits)
    weight = compressor.decompress(stored, scheme)["weight"][:, places]
    return stored | {"weight_packed": packed, "weight_g_idx": groups}, weight


def mixed():
    """Each part of a fused projection has another scheme."""
    return compressed_tensors(
        "w4 zero points",
        q_proj="fp8 channel",
        k_proj="fp8 tensor",
        v_proj="int8",
        o_proj="w4 order",
        up_proj="w8 packed",
    )


def unquantized(block):
    """The checkpoint stays as it is, and the weights are those that rounding it to FP8 gives."""
    return None, lambda name, weight: ({"weight": weight}, fp8(block(weight))[1](name, weight)[1])


def quantize(folder, kind, extras=None):
    """Rewrites a saved model, in two files that part each layer's tensors. Returns it with dequantized weights."""
    folder, (config, write) = Path(folder), kind
    stored, values = dict(extras or {}), load_file(folder / "model.safetensors")
    torch.manual_seed(0)
    for name, tensor in values.items():
        layer = name.removesuffix(".weight")
        if re.fullmatch(r".*(_proj|_mqa|\.w\d)", layer):
            tensors, values[name] = write(layer, tensor.float())
            stored |= {f"{layer}.{key}": each for key, each in tensors.items()}
        else:
            stored[name] = tensor

    def save(tensors, name):
        save_file({key: each.clone().contiguous() for key, each in tensors.items()}, folder / name, {"format": "pt"})

    (folder / "model.safetensors").unlink()
    save(values, "model.safetensors")
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    (folder / "model.safetensors").unlink()
    files = {name: f"model-0000{i % 2 + 1}-of-00002.safetensors" for i, name in enumerate(stored)}
    for file in set(files.values()):
        save({name: tensor for name, tensor in stored.items() if files[name] == file}, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    if config:
        set_config(folder, config)
    return model


def set_config(folder, config):
    path = Path(folder, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": config}))


def save_quantized(folder, kind, family="llama", extras=None, **changes):
    if family in MIXTURES:
        sizes = {"hidden_size": 160, "intermediate_size": 96, "moe_intermediate_size": 96}
        save_mixture(folder, family, **sizes | changes)
        return quantize(folder, kind, extras)
    original = save_tiny(folder, family, **SIZES | changes)
    for name, parameter in original.named_parameters():
        if name.endswith("proj.bias"):
            parameter.data.normal_()
    original.save_pretrained(folder)
    return quantize(folder, kind, extras)


def save_many_experts(folder):
    """For `check_step`."""
    names = {f"model.layers.{i}.self_attn.{key}_scale": i + j / 4 for i in (0, 1) for j, key in enumerate("kv", 1)}
    extras = {name: torch.tensor(value) for name, value in names.items()}
    return save_quantized(folder, awq(), "qwen3_moe", extras, num_experts=61)


def check_step(step, arguments, caches):
    """Of that model. No instruction has the floats of all the experts, and an H100 needs room for only a few."""
    report = torch.tpu.offline.compile(step, arguments, "h100")
    assert len(donors_in(report.stablehlo)) == len(caches)
    assert report.output_bytes < caches[0].nbytes
    assert "61x80x192xui8" in report.stablehlo
    assert not re.search(r"61x(160x192|96x160|192x160|160x96)x", report.stablehlo)
    assert report.temporary_bytes < 61 * 160 * 192 * 4 / 4, report
