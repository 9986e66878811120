"""`torch.tpu.ops.paged_attention`, against plain attention to each sequence on the CPU."""

import itertools
import math

import pytest
import torch

from systolic.integrations._steps import write_slots
from systolic.recording import Recording
from tests.support import assert_same, compiled, counted, for_each_target, moved, programs_in

HEADS, KEY_HEADS, FEATURES, VALUE_FEATURES = 4, 2, 8, 6


def batch(sequences, *, rows=320, slots=12, page_size=16, longest=400, dtype=torch.float32):
    """The op's arguments for (queries, length) pairs, with scattered pages and NaN in each slot that is not in use."""
    row_pages = math.ceil(longest / page_size)
    pages = slots * row_pages
    caches = [torch.full((pages, page_size, KEY_HEADS, each), math.nan) for each in (FEATURES, VALUE_FEATURES)]
    table = torch.randperm(pages).view(slots, row_pages)
    sequences = [*sequences, *[(0, 0)] * (slots - len(sequences))]
    for row, (_, length) in zip(table, sequences, strict=True):
        tokens = torch.arange(length)
        for cache in caches:
            cache[row[tokens // page_size], tokens % page_size] = torch.randn(length, *cache.shape[2:])
        row[math.ceil(length / page_size) :] = -1
    counts, lengths = zip(*sequences, strict=True)
    starts = torch.tensor([0, *itertools.accumulate(counts)])
    floats = [torch.randn(rows, HEADS, FEATURES), *caches]
    return [*(each.to(dtype) for each in floats), table.int(), starts.int(), torch.tensor(lengths).int()]


def reference(
    query,
    keys,
    values,
    table,
    starts,
    lengths,
    scale=FEATURES**-0.5,
    window=math.inf,
    softcap=None,
    sinks=None,
    is_causal=True,
):
    output = torch.zeros(len(query), HEADS, VALUE_FEATURES)
    sinks = torch.full((HEADS,), -math.inf) if sinks is None else sinks
    for row, start, end, length in zip(table, starts, starts[1:], lengths, strict=False):
        k, v = (x.float()[row].flatten(0, 1)[:length].repeat_interleave(HEADS // KEY_HEADS, 1) for x in (keys, values))
        scores = torch.einsum("qhd,khd->hqk", query[start:end].float(), k) * scale
        scores = softcap * torch.tanh(scores / softcap) if softcap else scores
        ago = torch.arange(length - (end - start), length)[:, None] - torch.arange(length)
        scores = scores.masked_fill((ago < 0) & is_causal | (ago.abs() > window), -math.inf)
        weights = torch.cat([scores, sinks[:, None, None].expand(-1, len(ago), 1)], 2).softmax(-1)[..., :-1]
        output[start:end] = torch.einsum("hqk,khe->qhe", weights, v)
    return output.to(query.dtype)


def attend(*arguments, **options):
    return torch.tpu.ops.paged_attention(*arguments, **options)


MIXED = [(1, 300), (0, 0), (150, 290), (1, 1), (3, 3), (128, 128), (1, 129), (0, 40), (2, 400)]


@pytest.mark.parametrize(
    ("layout", "options"),
    [
        ({}, {}),
        ({"page_size": 1}, {"window": 0}),
        ({"page_size": 48}, {"window": 140, "softcap": 1.5, "scale": 0.7}),
        ({"page_size": 256, "dtype": torch.bfloat16}, {"window": 2**40}),
        ({}, {"window": 20, "sinks": torch.tensor([-math.inf, -1, 2, 100])}),
        ({}, {"is_causal": False}),
        ({"page_size": 4}, {"is_causal": False, "window": 9}),
    ],
)
def test_prompts_and_decoding_in_one_batch(layout, options):
    arguments = batch(MIXED, **layout)
    tolerance = 2e-2 if "dtype" in layout else 1e-5
    assert_same(
        attend(*moved(arguments), **moved(options)), reference(*arguments, **options), atol=tolerance, rtol=tolerance
    )


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_float8_caches(dtype):
    query, keys, values, *tables = batch(MIXED)
    arguments = query, keys.to(dtype), values.to(dtype), *tables
    assert_same(attend(*moved(arguments)), reference(*arguments))


def test_keys_that_begin_with_their_values(fresh_dynamo):
    query, keys, _, *tables = batch(MIXED)
    output = compiled(attend)(*moved((query, keys, None, *tables)), value_features=VALUE_FEATURES)
    assert_same(output, reference(query, keys, keys[..., :VALUE_FEATURES], *tables))


@pytest.mark.parametrize(
    ("has_values", "options", "message"),
    [
        (True, {"value_features": 2}, "either value_cache, or value_features"),
        (False, {}, "either value_cache, or value_features"),
        (False, {"value_features": FEATURES + 1}, "from 1 to the keys' 8"),
        (True, {"sinks": torch.zeros(KEY_HEADS)}, "a score for each head"),
        (True, {"sinks": torch.zeros(HEADS, requires_grad=True)}, "no gradient"),
    ],
)
def test_bad_options_are_named(has_values, options, message):
    query, keys, values, *tables = moved(batch(MIXED))
    with pytest.raises(RuntimeError, match=message):
        attend(query, keys, values if has_values else None, *tables, **moved(options))


def test_one_program_serves_every_batch(fresh_dynamo):
    step = compiled(attend)
    step(*moved(batch(MIXED))).cpu()
    for sequences in ([], [(1, 7 + 35 * i) for i in range(12)], [(320, 320)]):
        arguments = batch(sequences)
        with counted() as counts:
            assert_same(step(*moved(arguments)), reference(*arguments))
        assert counts["compiles"] == 0


def test_pages_before_the_window_may_be_gone():
    arguments = batch([(2, 100)])
    expected = reference(*arguments, window=18)
    arguments[3][0, :5] = -1
    assert_same(attend(*moved(arguments), window=18), expected)


@pytest.mark.parametrize(
    ("argument", "place", "value", "message"),
    [
        (3, (0, 18), 10**6, "names a page"),
        (4, 1, 200, "query_starts must rise"),
        (4, -1, 2**31 - 1, "query_starts must rise"),
        (5, 2, 149, "below its count"),
        (5, 0, 2**31 - 1, "beyond its row"),
    ],
)
def test_an_unsound_batch_raises(argument, place, value, message):
    arguments = batch(MIXED)
    arguments[argument][place] = value
    with pytest.raises((RuntimeError, IndexError), match=message):
        attend(*moved(arguments)).cpu()


@pytest.mark.parametrize(
    ("argument", "spoil", "message"),
    [
        (0, lambda x: x[:, :3], "a divisor of its heads"),
        (0, lambda x: x.requires_grad_(), "no gradient"),
        (1, lambda x: x.double(), "dtype|type"),
        (2, lambda x: x[0], "must be 4D"),
        (3, lambda x: x.long(), "must be int32"),
        (4, lambda x: x[1:], "one entry more"),
    ],
)
def test_bad_arguments_are_named(argument, spoil, message):
    arguments = moved(batch(MIXED))
    arguments[argument] = spoil(arguments[argument])
    with pytest.raises(RuntimeError, match=message):
        attend(*arguments)


@for_each_target("v6e-1")
def test_compilers_accept_it(target):
    assert torch.tpu.offline.compile(attend, batch(MIXED, dtype=torch.bfloat16), target=target).fits


def test_a_server_writes_its_slots_without_reshaping_the_cache():
    def step(cache, slots, rows):
        write_slots(cache, slots, rows)
        return ()

    cache, slots, rows = torch.zeros(5, 4, 2, 8), torch.tensor([0, 7, 19], dtype=torch.int32), torch.randn(3, 2, 8)
    arguments = [each.to("tpu") for each in (cache, slots, rows)]
    recording = Recording(step, *arguments)
    recording(*arguments)
    cache.flatten(0, 1)[slots] = rows
    assert torch.equal(arguments[0].cpu(), cache)
    assert "20x2x8" not in recording.stablehlo


def test_a_narrow_cache_is_not_converted_to_read_its_pages(fresh_history):
    arguments = moved(batch([(1, 40), (3, 20)], dtype=torch.bfloat16))
    cache = "x".join(map(str, arguments[1].shape))
    with torch.tpu.explain() as report:
        torch.tpu.ops.paged_attention(*arguments).cpu()
    (text,) = [each for each in programs_in(report) if cache in each]
    gathers = [line for line in text.splitlines() if "stablehlo.gather" in line and cache in line]
    assert gathers
    assert all(f"{cache}x{'ui16' if torch.tpu.runtime() == 'host' else 'bf16'}" in line for line in gathers)
