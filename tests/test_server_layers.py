"""The experts and the attention that the servers' plugins share, without a server."""

import dataclasses
import functools
import os
import re

import pytest
import torch
import torch.nn.functional as F

from systolic.integrations import _experts
from systolic.integrations._attention import PagedBatch, attend_within
from systolic.integrations._serving import upload
from systolic.integrations._steps import unpad_weights
from systolic.recording import Recording
from tests.support import assert_same, donors_in, moved, programs_in, run_python
from tests.tpu_text import text_for
from tests.traffic import bytes_touched, whole_reads

SILU = _experts.ACTIVATIONS["silu"]
on_the_host = pytest.mark.skipif("COUNTS_PAGES" not in os.environ, reason="runs within test_in_a_fresh_process")


@pytest.mark.skipif(torch.tpu.runtime() != "host", reason="it counts pages of the host's memory")
def test_in_a_fresh_process():
    """In an old one, a heap that is scattered over huge pages would drown the counts."""
    code = f"import sys, pytest; sys.exit(pytest.main([{__file__!r}, '-k', 'the_host_touches']))"
    assert "skipped" not in run_python(code, {"COUNTS_PAGES": 1}).stdout


@dataclasses.dataclass
class Scaled:
    """Packed matrices: narrow numbers, and a scale for each output."""

    parts: tuple

    @property
    def shape(self):
        return self.parts[0].shape

    def unpack(self, numbers, scales):
        return numbers.float() * scales


def mix(hidden, weights, chosen, count, gate_up, down, *biases):
    return _experts.Experts(gate_up, down, SILU, *biases).mix(hidden, weights, chosen, count)


def mix_packed(hidden, weights, chosen, count, *parts):
    return mix(hidden, weights, chosen, count, Scaled(parts[:2]), Scaled(parts[2:]))


def run(function, *arguments):
    arguments = moved(arguments)
    return Recording(function, *arguments)(*arguments)


def mixed_on_cpu(hidden, weights, chosen, count, gate_up, down, biases=None):
    result = torch.zeros_like(hidden)
    for token in range(count):
        for weight, expert in zip(weights[token], chosen[token], strict=True):
            if expert != _experts.NO_EXPERT:
                first, second = (None, None) if biases is None else (each[expert] for each in biases)
                gate, up = F.linear(hidden[token], gate_up[expert], first).chunk(2)
                result[token] += weight * F.linear(F.silu(gate) * up, down[expert], second)
    return result


def tokens_of_every_kind():
    """Expert 0 takes several tiles, 4 has no token, some choices are another rank's, and the padding is NaN."""
    hidden, weights, chosen = torch.randn(50, 8), torch.rand(50, 3), torch.randint(-1, 4, (50, 3))
    chosen[:, :2] = chosen[:, :2].where(torch.rand(50, 2) < 0.2, 0)
    hidden[45:] = weights[45:] = torch.nan
    return hidden, weights, chosen, torch.tensor(45, dtype=torch.int32)


def test_experts_with_biases():
    tokens, matrices = tokens_of_every_kind(), (torch.randn(5, 12, 8), torch.randn(5, 8, 6))
    biases = torch.randn(5, 12), torch.randn(5, 8)
    assert_same(run(mix, *tokens, *matrices, *biases), mixed_on_cpu(*tokens, *matrices, biases), atol=1e-4, rtol=1e-4)


def test_packed_experts():
    tokens = tokens_of_every_kind()
    packed = [
        Scaled((torch.randint(-9, 9, (5, *shape), dtype=torch.int8), torch.rand(5, shape[0], 1) / 9))
        for shape in ((12, 8), (8, 6))
    ]
    expected = mixed_on_cpu(*tokens, *(each.unpack(*each.parts) for each in packed))
    assert_same(run(mix_packed, *tokens, *packed[0].parts, *packed[1].parts), expected, atol=1e-4, rtol=1e-4)


def test_the_bias_and_the_groups_sway_the_choice_but_not_the_weights():
    scores = torch.tensor([[0.9, 0.1, 0.1, 0.6, 0.5, 0.2, 0.3, 0.3, 0.3]])

    def choose(**options):
        weights, chosen = _experts.route(scores.logit().to("tpu"), 2, scoring="sigmoid", **moved(options))
        return dict(zip(chosen[0].tolist(), weights[0].tolist(), strict=True))

    assert choose(renormalize=True) == pytest.approx({0: 0.6, 3: 0.4})
    assert choose(renormalize=False, groups=(3, 1))[0] == pytest.approx(0.9)
    # The second group has the best two, and the bias puts every score below zero.
    bias = torch.tensor([-2, -2, -2, -2, -2, -1.65, -2, -2, -2])
    assert choose(renormalize=False, groups=(3, 1), bias=bias) == pytest.approx({3: 0.6, 5: 0.2})


EXPERTS, WIDTH = 64, 512


def decode_step(form, dtype, device):
    """Two tokens go to two experts. The padding names all the others."""
    chosen = torch.arange(EXPERTS).view(-1, 2)
    chosen[1] = chosen[0]
    tokens = torch.ones(32, WIDTH, dtype=dtype), torch.ones(32, 2), chosen, torch.tensor(2, dtype=torch.int32)
    shapes, matrices = ((EXPERTS, WIDTH, WIDTH), (EXPERTS, WIDTH, WIDTH // 2)), []
    for shape in shapes:
        if form == "packed":
            matrices += [
                torch.ones(shape, device=device).to(torch.float8_e4m3fn),
                torch.ones(*shape[:2], 1, dtype=dtype, device=device),
            ]
            continue
        matrices.append(torch.nn.Parameter(torch.empty(shape, dtype=dtype, device=device), requires_grad=False))
        if form == "in product order":
            _experts.in_product_order(matrices[-1])
        matrices[-1].fill_(1)
    return mix_packed if form == "packed" else mix, [*moved(tokens, device), *matrices]


FORMS = [
    ("in product order", torch.float32),
    ("in product order", torch.bfloat16),
    ("plain", torch.bfloat16),
    ("packed", torch.bfloat16),
]


@on_the_host
@pytest.mark.parametrize(("form", "dtype"), FORMS)
def test_the_host_touches_only_the_experts_used(form, dtype):
    function, arguments = decode_step(form, dtype, "tpu")
    step, size = Recording(function, *arguments), sum(each.nbytes for each in arguments[4:])
    step(*arguments)
    few = bytes_touched(lambda: step(*arguments))
    arguments[3] = torch.tensor(32, dtype=torch.int32).to("tpu")
    every = bytes_touched(lambda: step(*arguments))
    assert every - few > 0.6 * size
    assert few < 0.4 * size


@pytest.mark.parametrize(("form", "dtype"), FORMS[1:])
def test_an_h100_reads_no_whole_tensor_of_experts(form, dtype):
    function, arguments = decode_step(form, dtype, "meta")
    assert whole_reads(text_for("h100", function, *arguments), EXPERTS * WIDTH * WIDTH // 2) == []


def test_a_whole_read_is_noticed():
    assert whole_reads(text_for("h100", lambda x, i: x.cumsum(0)[i], torch.ones(64, 512), torch.tensor([3])), 64 * 512)


def test_experts_stay_in_the_order_of_the_product_once_they_are_loaded():
    layer = torch.nn.Module()
    layer.weight = torch.nn.Parameter(torch.empty(3, 10, 6, device="tpu"), requires_grad=False)
    _experts.in_product_order(layer.weight)
    layer.weight.copy_(loaded := torch.randn(3, 10, 6))
    unpad_weights(layer)
    with torch.tpu.explain() as report:
        torch.tpu.ops.ragged_dot(torch.ones(4, 6, device="tpu"), layer.weight.mT, upload(torch.ones(3).int())).cpu()
    assert re.search(r"func.func @main\([^)]*3x6x10x", programs_in(report)[-1])
    assert_same(layer.weight, loaded)


def batch_of(slots, caches):
    """One sequence, which is all new."""
    count = len(slots)
    table = torch.arange(8, dtype=torch.int32, device="tpu")[None]
    starts = torch.arange(2, dtype=torch.int32, device="tpu") * count
    return PagedBatch(slots, table, starts, starts[1:], {"layer": caches})


def causal(query, key, value, **options):
    return F.scaled_dot_product_attention(
        *(x.transpose(0, 1) for x in (query, key, value)), **{"is_causal": True} | options
    ).transpose(0, 1)


def attend(slots, query, key, value, scales, *caches):
    batch = batch_of(slots, caches)
    batch.write("layer", (key, value), scales.unbind())
    return batch.attend("layer", query, scales.unbind())


def attend_to_latents(slots, query, latents, expansion, cache):
    return batch_of(slots, [cache]).attend_to_latents("layer", query, latents, expansion, 5, 0.3, None)


def test_a_float8_cache_is_scaled_and_saturates():
    (query, key, value), scales = torch.randn(3, 20, 2, 8), torch.tensor([0.004, 3.0])
    caches = torch.zeros(2, 8, 4, 2, 8, dtype=torch.float8_e4m3fn)
    kept = [
        (x / scale).clamp(-448, 448).to(caches.dtype).float() * scale
        for x, scale in zip((key, value), scales, strict=True)
    ]
    assert key.abs().max() > 1.1 * kept[0].abs().max()
    output = run(attend, torch.arange(20, dtype=torch.int32), query, key, value, scales, *caches)
    assert_same(output, causal(query, *kept), atol=1e-4, rtol=1e-4)


def test_latent_attention_is_attention_to_what_the_latents_expand_to():
    query, latents, expansion = torch.randn(20, 3, 4 + 2), torch.randn(20, 7 + 2), torch.randn(3 * (4 + 5), 7)
    key, value = F.linear(latents[:, :7], expansion).view(20, 3, 9).split([4, 5], 2)
    key = torch.cat([key, latents[:, None, 7:].expand(-1, 3, -1)], 2)
    output = run(
        attend_to_latents, torch.arange(20, dtype=torch.int32), query, latents, expansion, torch.zeros(8, 4, 1, 9)
    )
    assert_same(output, causal(query, key, value, scale=0.3), atol=1e-4, rtol=1e-4)


def test_attention_within_sequences():
    rows, sizes = torch.randn(3, 150, 2, 8), [1, 140, 0, 6]
    expected = [causal(*each, is_causal=False) for each in rows[:, :147].split(sizes, 1)]
    output = run(attend_within, *rows, torch.tensor([0, 1, 141, 141, 147], dtype=torch.int32))
    assert_same(output, torch.cat([*expected, torch.zeros(3, 2, 8)]))


def attention_step(kind, dtype, device):
    """Returns the function, its arguments, and the caches among those."""
    ones = functools.partial(torch.ones, dtype=torch.bfloat16, device=device)
    slots = torch.arange(8, dtype=torch.int32, device=device)
    if kind == "latent":
        caches = [ones(1 << 15, 16, 1, 96).to(dtype)]
        return attend_to_latents, [slots, ones(8, 4, 48), ones(8, 96), ones(4 * 21, 64), *caches], caches
    caches = [ones(1 << 14, 16, 2, 64).to(dtype) for _ in range(2)]
    return attend, [slots, *(ones(8, 2, 64) for _ in range(3)), ones(2).float(), *caches], caches


CACHES = [
    ("plain", torch.bfloat16),
    ("plain", torch.float8_e4m3fn),
    ("latent", torch.bfloat16),
    ("latent", torch.float8_e5m2),
]


@on_the_host
@pytest.mark.parametrize(("kind", "dtype"), CACHES)
def test_the_host_touches_only_the_pages_used(kind, dtype):
    function, arguments, caches = attention_step(kind, dtype, "cpu")
    arguments = list(map(upload, arguments))
    step = Recording(function, *arguments)
    step(*arguments)
    assert bytes_touched(lambda: step(*arguments)) < caches[0].nbytes / 2


@pytest.mark.parametrize(("kind", "dtype"), CACHES)
def test_an_h100_updates_the_caches_in_place_and_reads_no_whole_one(kind, dtype):
    function, arguments, caches = attention_step(kind, dtype, "meta")
    text = text_for("h100", function, *arguments)
    assert len(donors_in(text)) == len(caches)
    assert whole_reads(text, caches[0].nbytes) == []
