"""The readers of quantized checkpoints, which both servers share, against the formats' own. No engine starts."""

from types import SimpleNamespace

import pytest
import torch
from vllm.model_executor.layers.quantization.utils import quant_utils
from vllm.scalar_type import scalar_types

from systolic.integrations._quantized_formats import StoredMatrix, scheme_of
from tests.integrations import quantized
from tests.integrations.quantized import awq, compressed_tensors, fp8, gptq

KINDS = {
    "fp8 tensor": fp8(),
    "fp8 block": fp8([128, 128]),
    "awq": awq(),
    "gptq": gptq(),
    "gptq order": gptq(sym=False, desc_act=True),
    "gptq 8 bits": gptq(bits=8, size=-1, sym=False),
    "gptq short group": gptq(size=128),
    "gptq_v2": gptq(sym=False, layout="gptq_v2"),
    **{f"compressed-tensors {name}": compressed_tensors(name) for name in quantized.SCHEMES},
}


def scheme(config, name=None):
    return scheme_of(name, SimpleNamespace(quantization_config=config))


def read(config, tensors):
    return StoredMatrix("layer", tensors, scheme(config)).read()


@pytest.mark.parametrize("kind", KINDS)
def test_a_matrix_and_a_shard_of_it_have_the_stored_values(kind):
    torch.manual_seed(0)
    (config, write), weight = KINDS[kind], torch.randn(160, 288)
    # Rows of one sign have the lowest and the highest zero point.
    weight[3], weight[12] = weight[3].abs(), -weight[12].abs()
    tensors, expected = write("layer", weight)
    matrix = read(config, tensors)
    assert (expected - weight).square().mean() < 0.03
    assert matrix.bits == (4 if any(word in kind for word in ("awq", "gptq", "w4")) and "8" not in kind else 8)
    torch.testing.assert_close(matrix.dequantized(), expected)
    torch.testing.assert_close(matrix[80:160, 144:288].dequantized(), expected[80:, 144:])


def test_awq_as_vllm_packs_it():
    expected, codes, scales, zeros = quant_utils.quantize_weights(torch.randn(64, 24), scalar_types.uint4, 32, True)
    words = {"qweight": quant_utils.awq_pack(codes, 4, 64, 24), "qzeros": quant_utils.awq_pack(zeros, 4, 2, 24)}
    torch.testing.assert_close(read(awq()[0], words | {"scales": scales}).dequantized(), expected.T)
    assert torch.equal(quantized.packed_for_awq(codes), words["qweight"])


@pytest.mark.parametrize(("bits", "kind", "word"), [(4, "uint4b8", 0x77777777), (8, "uint8b128", 0x7F7F7F7F)])
def test_gptq_as_vllm_packs_it(bits, kind, word):
    """vLLM ignores the zero points of a symmetric checkpoint. These words are what published ones hold."""
    expected, codes, scales, _ = quant_utils.quantize_weights(torch.randn(64, 24), getattr(scalar_types, kind), 32)
    zeros = torch.full((2, 24 * bits // 32), word, dtype=torch.int32)
    tensors = {"qweight": quant_utils.gptq_pack(codes, bits, 64, 24), "qzeros": zeros, "scales": scales}
    matrix = read(gptq(bits)[0], tensors)
    torch.testing.assert_close(matrix.dequantized(), expected.T)
    assert matrix.zero_points is None
    assert torch.equal(quantized.packed(codes.T, bits).T, tensors["qweight"])


def test_gptq_zero_points_as_vllm_packs_them():
    expected, codes, scales, zeros = quant_utils.quantize_weights(torch.randn(64, 24), scalar_types.uint4, 32, True)
    words = {"qweight": quant_utils.gptq_pack(codes, 4, 64, 24), "qzeros": quant_utils.pack_cols(zeros - 1, 4, 2, 24)}
    torch.testing.assert_close(read(gptq(sym=False)[0], words | {"scales": scales}).dequantized(), expected.T)


def with_weights(**changes):
    config = compressed_tensors("w4")[0]
    config["config_groups"]["group_0"]["weights"] |= changes
    return config


@pytest.mark.parametrize(
    ("config", "name", "message"),
    [
        (None, "awq", "give --quantization fp8"),
        ({"quant_method": "bitsandbytes"}, None, "bitsandbytes quantization; serve a copy in"),
        (fp8()[0], "mxfp4", "leave out --quantization"),
        (awq()[0] | {"version": "GEMV"}, None, "'gemv'"),
        (gptq(bits=3)[0], None, "bits is 3"),
        (gptq()[0] | {"dynamic": {"+:.*down": {"bits": 2}}}, None, "bits is 2"),
        (gptq(layout="marlin")[0], None, "'marlin'"),
        (with_weights(type="float"), None, "'float', 4"),
        (with_weights() | {"transform_config": {"config_groups": {"u": {}}}}, None, "transforms"),
        (with_weights() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, None, "sparse format"),
    ],
)
def test_other_schemes_are_refused(config, name, message):
    with pytest.raises(ValueError, match=message):
        scheme(config, name)


@pytest.mark.parametrize(
    ("kind", "name", "spoil", "message"),
    [
        ("fp8 block", "weight_scale_inv", None, "needs one weight_scale"),
        ("fp8 block", "weight_scale_inv", lambda x: x[:, 1:], r"has \[2, 2\] scales"),
        ("fp8 block", "weight", lambda x: x.view(torch.int8), "codes are torch.int8"),
        ("awq", "qweight", None, "needs one weight"),
        ("gptq order", "g_idx", None, "no g_idx"),
        ("gptq order", "g_idx", lambda x: x + 1, "each column a group"),
        ("compressed-tensors w4 zero points", "weight_zero_point", None, "no weight_zero_point"),
    ],
)
def test_a_layer_that_disagrees_with_its_scheme_is_refused(kind, name, spoil, message):
    config, write = KINDS[kind]
    tensors, _ = write("layer", torch.randn(160, 288))
    tensor = tensors.pop(name)
    with pytest.raises(ValueError, match=message):
        read(config, tensors | ({name: spoil(tensor)} if spoil else {}))
