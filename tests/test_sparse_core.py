"""The SparseCore ops: their twins' values on the host, and the text of their forms for a TPU."""

import json
import re

import jax
import pytest
import torch
import torch.nn.functional as F
from torch.tpu import ops

from systolic import testing
from systolic._offline import tracing
from systolic._runtime import chips
from tests.sparse_embeddings import BETAS, EPSILON, RATE, expected_state, formula, random, state_for, update
from tests.support import assert_one_native_call, assert_same, compiled, for_each_target, moved, programs_in, run_python
from tests.tpu_text import custom_calls, run_with_jax, text_for

PAD = 2**31 - 1
ROWS, WIDTH = 21, 8
# Bags that are empty, that repeat an id, that share ids, and that hold only the id 5, which some tests call padding.
IDS = torch.tensor([3, 3, 20, 0, 5, 5, 7, 3, 8, 5, 1, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20])
OFFSETS = torch.tensor([0, 4, 4, 5, 9, 9, 11, 21])
LIMITS = {"max_ids_per_partition": 16, "max_unique_ids_per_partition": 16}


def packed(ids=IDS, **options):
    return ops.pack_embedding_bags(ids, ROWS, OFFSETS, **{"mode": "sum", **LIMITS, **options})


def look_up(bags, table):
    return ops.sparse_dense_matmul(*bags.csr, table, *bags.limits)


def sharded(table):
    return ops.shard_embedding_table(table).to("tpu")


def test_the_packing(fresh_dynamo):
    ids, offsets = torch.tensor([4, 1, 4, 2, 2, 7]), torch.tensor([0, 3, 4, 4])
    csr, limits = ops.pack_embedding_bags(ids, 8, offsets, mode="sum", max_ids_per_partition=3, sparse_cores=2)
    assert limits == (4, 3, 8)
    assert csr[0].tolist() == [2, 9, *[16] * 6, 1, 9, *[16] * 6]
    places = [0, 1, 8, 16, 24]
    assert [each[places].tolist() for each in csr[1:]] == [[1, 2, 0, 1, 3], [1, 0, 0, 1, 1], [1, 2, 1, 1, 1]]
    assert (csr[1] != PAD).nonzero().flatten().tolist() == places
    table = ops.shard_embedding_table(torch.arange(1, 6), sparse_cores=2)
    assert table.tolist() == [1, 3, 5, *[0] * 5, 2, 4, *[0] * 6]
    assert compiled(ops.unshard_embedding_table)(moved(table), 5).tolist() == [1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    "options",
    [
        {"mode": "sum"},
        {"mode": "mean", "padding_idx": 5},
        {"mode": "sum", "padding_idx": 5 - ROWS, "per_sample_weights": random(len(IDS))},
    ],
)
def test_a_lookup_and_its_gradient_match_embedding_bag(options, mode):
    table, grad = random(ROWS, WIDTH).requires_grad_(), random(len(OFFSETS), WIDTH)
    expected, own = F.embedding_bag(IDS, table, OFFSETS, **options), moved(table)
    actual = look_up(packed(IDS.to("tpu"), **options), ops.shard_embedding_table(own))
    assert_same(
        (actual, torch.autograd.grad(actual, own, moved(grad))), (expected, torch.autograd.grad(expected, table, grad))
    )


def test_other_forms_of_bags():
    table, matrix = random(ROWS, WIDTH), IDS[:16].view(8, 2).int()
    closed = {"offsets": F.pad(OFFSETS, (0, 1), value=len(IDS)), "include_last_offset": True}
    for ids, options in ((matrix, {}), (IDS, closed), (IDS[:0], {"offsets": 0 * OFFSETS})):
        bags = ops.pack_embedding_bags(ids, ROWS, **options, **LIMITS).to("tpu")
        assert_same(look_up(bags, sharded(table)), F.embedding_bag(ids, table, **options))


OPTIMIZERS = [("sgd", False), ("adagrad", False), ("adagrad", True), ("adam", False), ("adam", True)]


@pytest.mark.parametrize(("name", "is_row_wise"), OPTIMIZERS)
def test_an_update_changes_only_the_rows_that_were_looked_up(name, is_row_wise):
    state, grad = state_for(name, is_row_wise, ROWS, WIDTH), random(len(OFFSETS), WIDTH)
    expected = expected_state(name, state, IDS, OFFSETS, grad, padding_idx=5)
    bags = packed(mode="mean", padding_idx=5).to("tpu")
    actual = update(name, *bags, list(map(sharded, state)), *moved((grad, torch.tensor(RATE))))
    assert_same([ops.unshard_embedding_table(each.cpu(), ROWS) for each in actual], expected)


@pytest.mark.parametrize(
    ("name", "optimizer", "options"),
    [
        ("sgd", torch.optim.SGD, {}),
        ("adagrad", torch.optim.Adagrad, {"eps": EPSILON}),
        ("adam", torch.optim.SparseAdam, {"betas": BETAS, "eps": EPSILON}),
    ],
)
def test_compiled_training_matches_torch_optim(name, optimizer, options, fresh_dynamo):
    table = random(ROWS, WIDTH).requires_grad_()
    optimizer = optimizer([table], lr=RATE, **options)
    state = [sharded(table.detach() * (not index)) for index in range(len(state_for(name, False, ROWS, WIDTH)))]

    @compiled
    def train(bags, rate):
        for old, new in zip(state, update(name, *bags, state, look_up(bags, state[0]).cos(), rate), strict=True):
            old.copy_(new)

    for step in (1, 2, 3):
        ids = IDS * step % ROWS
        optimizer.zero_grad()
        F.embedding_bag(ids, table, OFFSETS, mode="sum", sparse=True).sin().sum().backward()
        with torch.sparse.check_sparse_tensor_invariants():
            optimizer.step()
        correction = (1 - BETAS[1] ** step) ** 0.5 / (1 - BETAS[0] ** step) if name == "adam" else 1
        arguments = (packed(ids).to("tpu"), torch.tensor(RATE * correction).to("tpu"))
        train(*arguments) if step == 1 else assert_one_native_call(train, *arguments)
    assert_same(ops.unshard_embedding_table(state[0], ROWS), table, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("error", "message", "options"),
    [
        (ValueError, "max_ids_per_partition is 3, but this batch needs 10", {"max_ids_per_partition": 3}),
        (ValueError, "max_unique_ids_per_partition is 9", {"max_unique_ids_per_partition": 9}),
        (IndexError, "from 1 to 21, but the table has 21", {"input": IDS + 1}),
        (ValueError, "7 bags must be a positive multiple", {"offsets": OFFSETS[:-1]}),
        (ValueError, "never fall", {"offsets": OFFSETS[[0, 3, 1, 4]]}),
        (ValueError, "or a vector with", {"offsets": None}),
        (TypeError, "int32 or int64", {"input": IDS.float()}),
        (ValueError, "mode must be", {"mode": "max"}),
        (ValueError, 'need mode="sum"', {"per_sample_weights": IDS.float()}),
        (ValueError, "padding_idx", {"padding_idx": ROWS}),
        (ValueError, "the ranks must agree", {"world_size": 2}),
    ],
)
def test_packing_refuses(error, message, options):
    with pytest.raises(error, match=message):
        ops.pack_embedding_bags(**{"input": IDS, "num_embeddings": ROWS, "offsets": OFFSETS, **options})


@pytest.mark.parametrize(
    ("tensor", "place", "value", "limits", "message"),
    [
        (0, 1, 2, (8, 16, 16), "where each row ends"),
        (0, 7, 99, (8, 16, 16), "where each row ends"),
        (1, 0, 16, (8, 16, 16), "an id is out of range"),
        (2, 0, -1, (8, 16, 16), "a sample id is out of range"),
        (3, 0, 1, (8, 9, 16), "more ids than max_ids_per_partition, which is 9"),
        (3, 0, 1, (8, 16, 9), "more distinct ids than"),
    ],
)
def test_a_bad_batch_raises_and_changes_no_row(tensor, place, value, limits, message):
    csr, table = packed().csr, sharded(random(ROWS, WIDTH))
    csr[tensor][place] = value
    inputs = moved((random(8, WIDTH), torch.tensor(RATE)))
    results = update("sgd", moved(csr), limits, [table], *inputs)
    with pytest.raises((RuntimeError, IndexError), match=message):
        results[0].cpu()
    assert_same(results[0], table)


def test_ids_that_were_packed_for_a_job_are_refused_outside_it():
    with pytest.raises(RuntimeError, match="packed for more shards than the table's 2"):
        look_up(packed(world_size=2).to("tpu"), sharded(random(ROWS, WIDTH))).cpu()


def test_a_table_has_a_part_for_each_rank(monkeypatch):
    monkeypatch.setattr(ops._sparse_packing, "_devices_by_length", {})
    table, layout = torch.arange(1, 11), {"sparse_cores": 2, "world_size": 2}
    parts = [ops.shard_embedding_table(table, rank=rank, **layout) for rank in (0, 1)]
    assert parts[1].tolist() == [3, 7, *[0] * 6, 4, 8, *[0] * 6]
    assert_same(ops.unshard_embedding_table(torch.cat(parts), 10, **layout), table)
    with pytest.raises(ValueError, match="rank must be from 0"):
        ops.shard_embedding_table(table, rank=2, **layout)
    with pytest.raises(ValueError, match="pass rank="):
        ops.shard_embedding_table(table, **layout)
    ids = torch.arange(4).view(4, 1)
    with pytest.raises(ValueError, match="pass world_size=2 if the ids are for it"):
        ops.pack_embedding_bags(ids, 10)
    assert ops.pack_embedding_bags(ids, 10, world_size=1).limits[0] == 4


def test_a_name_with_a_newline_is_explained_in_one_line():
    arguments = (*packed().to("tpu"), [sharded(random(ROWS, WIDTH))])
    with torch.tpu.explain() as explanation:
        for title in ("one", "two\nlines"):
            update("sgd", *arguments, *moved((random(len(OFFSETS), WIDTH), torch.tensor(RATE))), title)
    messages = [entry.message for entry in explanation.entries]
    assert any("two\\nlines" in message for message in messages)
    assert not any("\n" in message for message in messages)


def test_arguments_that_do_not_fit_are_refused():
    (csr, limits), table = packed().to("tpu"), sharded(random(ROWS, WIDTH))
    grad, rate = moved((random(8, WIDTH), torch.tensor(RATE)))
    for message, arguments in {
        "not a packing for 2": ("sgd", (csr[0][:8], *csr[1:]), limits, [table], grad, rate),
        "one length": ("sgd", (*csr[:3], csr[3][:8]), limits, [table], grad, rate),
        "gains must be float32": ("sgd", (*csr[:3], csr[2]), limits, [table], grad, rate),
        "multiple of the 2": ("sgd", csr, (7, 16, 16), [table], grad, rate),
        "must be positive": ("sgd", csr, (8, 0, 16), [table], grad, rate),
        "not in shards": ("sgd", csr, limits, [table[:3]], grad, rate),
        "activations_grad must have": ("sgd", csr, limits, [table], grad[:2], rate),
        "one number": ("sgd", csr, limits, [table], grad, grad),
        "accumulator must have": ("adagrad", csr, limits, [table, table[0]], grad, rate),
        "momentum must be 2D": ("adam", csr, limits, [table, table[:, 0], table], grad, rate),
    }.items():
        with pytest.raises(RuntimeError, match=message):
            update(*arguments)


def unstack(stacked):
    return ops.sparse_dense_matmul_activation_unstack(stacked, [4, 8], [3, 2])


def test_stacking(fresh_dynamo):
    stacked = random(12, 4).requires_grad_()
    expected = [stacked[[0, 1, 6, 7], :3], stacked[[2, 3, 4, 5, 8, 9, 10, 11], :2]]
    grad = torch.autograd.grad(expected[1].square().sum(), stacked)
    for function in (unstack, compiled(unstack)):
        own = moved(stacked)
        actual = function(own)
        assert_same((actual, torch.autograd.grad(actual[1].square().sum(), own)), (expected, grad))
    features = moved(expected)
    again = ops.sparse_dense_matmul_gradient_stack(features, 12, 4)
    assert_same(torch.autograd.grad(again, features, moved(stacked)), expected)
    for sizes, dims, message in (([5, 7], [1, 1], "multiple of"), ([4], [1], "sum to 4"), ([12], [5], "must fit")):
        with pytest.raises(RuntimeError, match=message):
            ops.sparse_dense_matmul_activation_unstack(own, sizes, dims)


# Rows of 3, 0, 9 and 0 entries.
POINTERS = torch.tensor([3, 8, 17, 24], dtype=torch.int32)
HELD = torch.tensor([0, 1, 2, *range(8, 17)])
INDICES = torch.full((40,), PAD, dtype=torch.int32).index_put((HELD,), IDS[:12].int())


def gather(pointers, indices, table):
    return ops.sparse_gather(pointers, indices, table, 10)


def test_iota_and_gather(fresh_dynamo):
    numbers = torch.full((30,), PAD, dtype=torch.int32).index_put((HELD,), torch.arange(12, dtype=torch.int32))
    table, grad = random(ROWS, WIDTH).requires_grad_(), random(40, WIDTH)
    expected = F.pad(table[IDS[:12]], (0, 0, 0, 28))
    expected = (expected, torch.autograd.grad(expected, table, grad))
    for wrap in (lambda function: function, compiled):
        assert_same(wrap(ops.sparse_iota)(moved(POINTERS), 30, 10), numbers)
        inputs = moved((POINTERS, INDICES, table))
        actual = wrap(gather)(*inputs)
        assert_same((actual, torch.autograd.grad(actual, inputs[2], moved(grad))), expected)
    for message, call in {
        "longer than": lambda: ops.sparse_iota(inputs[0], 30, 8),
        "within the entries": lambda: ops.sparse_iota(inputs[0], 20, 10),
        "out of range": lambda: gather(*inputs[:2], inputs[2][:20]),
        "40 in all": lambda: gather(inputs[0], inputs[1][:30], inputs[2]),
    }.items():
        with pytest.raises((RuntimeError, IndexError), match=message):
            call().cpu()


def test_gather_backward_skips_what_is_out_of_range():
    indices, total, grad = torch.tensor([1, -1, 3, 1, 2**32]), random(3, 2).requires_grad_(), random(5, 2)
    inputs = [testing.upload_padded(each).requires_grad_(each.is_floating_point()) for each in (grad, indices, total)]
    expected = total.index_add(0, indices[[0, 3]], grad.requires_grad_()[[0, 3]])
    actual = ops.sparse_gather_backward(*inputs)
    assert_same(actual, expected)
    assert_same(
        torch.autograd.grad(actual, inputs[::2], actual),
        torch.autograd.grad(expected, (grad, total), expected),
    )


def row_body():
    def body(row, count, ids, values, other_count, others, scale):
        return ids + row, values.cumsum() * scale + others + 100 * (count - other_count)

    types = zip([(), (), (10,), (10,), (), (10,), ()], "iiififf", strict=True)
    return jax.jit(body).lower(*(jax.ShapeDtypeStruct(shape, dtype) for shape, dtype in types)).as_text()


def map_rows(body, *tensors, longest=10):
    return ops.sparse_map_row(tensors[:5], [3, 2], tensors[5:], body, tensors[:3], longest)


MAPPED = (POINTERS, INDICES, random(40), torch.tensor([1, 10, 16, 16]).int(), random(16), torch.tensor(2.0))


def test_map_row(fresh_dynamo):
    ids, values = INDICES.clone(), torch.zeros(40)
    ids[8:17] += 2
    values[:3] = 2 * MAPPED[2][:3].cumsum(0) + F.pad(MAPPED[4][:1], (0, 2)) + 200
    values[8:17] = 2 * MAPPED[2][8:17].cumsum(0) + 900
    body, inputs = row_body(), moved(MAPPED)
    for function in (map_rows, compiled(map_rows)):
        assert_same(function(body, *inputs), [POINTERS, ids, values])
    with pytest.raises(ValueError, match=r"must have the type .*tensor<9xi32>"):
        map_rows(body, *inputs, longest=9)
    with pytest.raises(ValueError, match="must be a StableHLO module"):
        map_rows(body + "}", *inputs)


def test_padded_inputs_give_the_same_results():
    csr, limits = packed()
    state = list(map(ops.shard_embedding_table, state_for("adam", True, ROWS, WIDTH)))
    body = row_body()
    for function, inputs in (
        (lambda *each: ops.sparse_dense_matmul(*each, *limits), (*csr, state[0])),
        (
            lambda *each: update("adam", each[:4], limits, each[4:7], *each[7:]),
            (*csr, *state, random(8, WIDTH), torch.tensor(RATE)),
        ),
        (lambda x: ops.sparse_dense_matmul_gradient_stack(unstack(x), 12, 5), [random(12, 4)]),
        (gather, (POINTERS, INDICES, random(ROWS, WIDTH))),
        (lambda *each: map_rows(body, *each), MAPPED),
    ):
        assert_same(function(*map(testing.upload_padded, inputs)), function(*moved(inputs)))


def test_the_host_can_imitate_four_cores():
    code = """
        import torch
        from torch.tpu import ops
        table, ids = torch.randn(21, 8), torch.arange(20).view(4, 5)
        csr, limits = ops.pack_embedding_bags(ids, 21).to("tpu")
        assert ops.sparse_core_count() == 4 and len(csr[0]) == 32
        actual = ops.sparse_dense_matmul(*csr, ops.shard_embedding_table(table).to("tpu"), *limits)
        torch.testing.assert_close(actual.cpu(), table[ids].mean(1))
        first, _ = ops.sparse_dense_matmul_activation_unstack(torch.arange(12.0)[:, None].to("tpu"), [4, 8], [1, 1])
        assert first.tolist() == [[0], [3], [6], [9]]
    """
    run_python(code, {"TORCH_TPU_SPARSE_CORES": 4})


def config_of(call):
    config = json.loads(call["backend_config"])
    assert config.pop("device_type") == "DEVICE_TYPE_SPARSECORE"
    return config


def types_of(tensors):
    names = {torch.int32: "i32", torch.float32: "f32"}
    return [f"tensor<{''.join(f'{size}x' for size in each.shape)}{names[each.dtype]}>" for each in tensors]


def tuple_of(tensors):
    return f"tuple<{', '.join(types_of(tensors))}>"


MATMUL_CONFIG = {**LIMITS, "pad_value": PAD, "sharding_strategy": 1}


def lookup_for(cores):
    csr, limits = packed(sparse_cores=cores)
    inputs = (csr[0].int(), *csr[1:], ops.shard_embedding_table(random(ROWS, WIDTH), sparse_cores=cores))
    return lambda *each: ops.sparse_dense_matmul(*each, *limits), inputs


@pytest.mark.parametrize("chip", [chip for chip in chips.CHIPS if chip.target], ids=lambda chip: chip.version)
def test_each_chip_gets_its_own_lookup(chip):
    function, inputs = lookup_for(chip.sparse_cores_per_device or 2)
    text = text_for(chip.target, function, *inputs)
    if not chip.sparse_cores_per_device:
        assert_same(run_with_jax(text, *inputs)[0], F.embedding_bag(IDS, random(ROWS, WIDTH), OFFSETS, mode="sum"))
        return
    (call,) = custom_calls(text)
    assert call["call_target_name"] == "SparseDenseMatmulOp"
    pointers = f"tensor<{chip.sparse_cores_per_device * chip.sparse_core_simd_width}xi32>"
    assert call["operands"] == [pointers, *types_of(inputs[1:]), "tensor<8x8xf32>"]
    assert call["results"] == ["tensor<8x8xf32>"]
    assert config_of(call) == {"sparse_dense_matmul_config": MATMUL_CONFIG}
    assert '_xla_compute_type = "sparse"' in call["mhlo.frontend_attributes"]


def test_a_packing_for_another_chip_is_refused_and_an_odd_width_gets_the_portable_lowering():
    function, inputs = lookup_for(2)
    with pytest.raises(RuntimeError, match="not a packing for 4 SparseCores"):
        text_for("v5p-8", function, *inputs)
    assert not custom_calls(text_for("v6e-1", function, *inputs[:4], inputs[4][:, :5]))


def test_what_is_cached_ahead_is_the_form_for_the_target(fresh_dynamo):
    function, inputs = lookup_for(2)
    for target, count in (("v6e-1", 1), ("v5e-1", 0)):
        (text,) = tracing.trace(compiled(function), inputs, {}, target).compiled_graphs
        assert len(custom_calls(text)) == count


def update_for(name, is_row_wise):
    (csr, limits), state = packed(), state_for(name, is_row_wise, 32, WIDTH)

    def function(*each):
        return update(name, each[:4], limits, each[5:-1], each[4], each[-1], 'a "name"\n}')

    return function, (csr[0].int(), *csr[1:], random(8, WIDTH), *state, torch.tensor(RATE))


@pytest.mark.parametrize(("name", "is_row_wise"), OPTIMIZERS)
def test_the_updates_for_a_tpu(name, is_row_wise):
    function, inputs = update_for(name, is_row_wise)
    text, state = text_for("v6e-1", function, *inputs), inputs[5:-1]
    rates = {"sgd": [RATE], "adagrad": [RATE, EPSILON], "adam": [RATE, 1 - BETAS[0], 1 - BETAS[1], EPSILON]}[name]
    (call,) = custom_calls(text)
    assert call["call_target_name"] == "SparseDenseMatmulGradOpWithOptimizerUpdate"
    assert call["operands"] == types_of(inputs[:-1]) + ["tensor<f32>"] * len(rates)
    assert call["results"] == [tuple_of(state)]
    counts = {"num_slot_variables": len(state) - 1, "num_hyperparameters": len(rates)}
    assert config_of(call) == {"sparse_dense_matmul_config": MATMUL_CONFIG | counts}

    step = call["called_computations"].strip("[@]")
    grad, rows = inputs[4][:1], [each[:1] for each in state]
    actual = run_with_jax(text, grad, *rows, *(torch.full_like(grad, rate) for rate in rates), function=step)
    assert_same(actual, formula(name, rows, grad))


def other_ops():
    body = row_body()
    return {
        "SparseActivationsUnstackInterleaved": (unstack, [random(12, 4)]),
        "SparseGradientsStackInterleaved": (
            lambda *each: ops.sparse_dense_matmul_gradient_stack(each, 12, 4),
            [random(4, 3), random(8, 2)],
        ),
        "SparseGather": (gather, (POINTERS, INDICES, random(ROWS, WIDTH))),
        "SparseIota": (lambda pointers: ops.sparse_iota(pointers, 40, 10), [POINTERS]),
        "SparseMapRow": (lambda *each: map_rows(body, *each), MAPPED),
    }


def test_the_other_ops_for_a_tpu():
    calls = []
    for name, (function, inputs) in other_ops().items():
        calls += custom_calls(text_for("v6e-1", function, *inputs))
        assert calls[-1]["call_target_name"] == name
        assert not custom_calls(text_for("v5e-1", function, *inputs))
    unstacking, stacking, gathering, iota, mapping = calls
    for call, stacked, features in ((unstacking, "operand", "result"), (stacking, "result", "operand")):
        assert (call[f"{stacked}s"], call[f"{features}s"]) == (
            ["tensor<12x4xf32>"],
            ["tensor<4x3xf32>", "tensor<8x2xf32>"],
        )
        layouts = [re.findall(r"dense<(.*?)>", call[f"{side}_layouts"]) for side in (stacked, features)]
        assert layouts == [["[1, 0]"], ["[0, 1]"] * 2]
    assert gathering["operands"] == ["tensor<21x8xf32>", tuple_of([POINTERS, INDICES])]
    assert (iota["operands"], iota["results"]) == (types_of([POINTERS]), types_of([INDICES]))
    assert mapping["operands"] == [tuple_of(MAPPED[:3]), tuple_of(MAPPED[3:5]), "tensor<f32>"]
    assert mapping["results"] == types_of(MAPPED[:3])
    rows, wait = {"max_non_zeroes_per_row": 10, "max_pad_per_row": 8}, {"wait_threshold": 0.5}
    assert config_of(gathering) == {"csr_config": rows, "sparse_map_row_config": wait}
    assert config_of(iota) == {"csr_config": rows | {"pad_value": PAD}, "sparse_map_row_config": wait}
    wait |= {"is_output_parallel": True, "result_row_pointer_op_index": 0}
    assert config_of(mapping) == {"csr_config": rows | {"pad_value": PAD}, "sparse_map_row_config": wait}


def offloaded_in(text):
    return set(re.findall(r'"stablehlo\.(\w+)".*"sparseoffload"', text)) & {"sine", "cosine", "tanh"}


def sine_on(stream, x):
    with torch.tpu.stream(stream):
        x = x.sin()
    return x.tanh()


def test_a_pinned_stream_offloads_its_ops_and_their_gradients(mode, fresh_dynamo):
    x = random(5, 3).requires_grad_()
    expected = (x.sin().tanh(), torch.autograd.grad(x.sin().tanh().sum(), x))
    for pinned, offloaded in ((None, set()), ("sparsecore", {"sine", "cosine"})):
        with torch.tpu.explain() as explanation:
            own = moved(x)
            y = sine_on(torch.tpu.Stream(pinned=pinned), own)
            assert_same((y, torch.autograd.grad(y.sum(), own)), expected)
        assert offloaded_in("".join(programs_in(explanation))) == offloaded


@pytest.mark.filterwarnings("ignore:Dynamo does not know how to trace")
def test_offloading_in_compiled_functions_and_for_each_chip(fresh_dynamo):
    stream, x, whole = torch.tpu.Stream(pinned="sc"), random(5, 3), compiled(lambda each: each.sin())
    whole(moved(x))
    with torch.tpu.explain() as explanation, torch.tpu.stream(stream):
        assert_same(whole(moved(x)), x.sin())
    assert offloaded_in("".join(programs_in(explanation))) == {"sine"}
    with torch.tpu.explain() as explanation:
        assert_same(compiled(sine_on, fullgraph=False)(stream, moved(x)), x.sin().tanh())
    assert offloaded_in("".join(programs_in(explanation))) == {"sine"}
    for target, offloaded in (("v5e-1", set()), ("v6e-1", {"sine"})):
        text = text_for(target, lambda each: sine_on(stream, each), x)
        assert not custom_calls(text)
        assert offloaded_in(text) == offloaded


def test_a_stream_within_a_whole_graph(fresh_dynamo):
    @compiled
    def function(stream, x):
        if stream is not None:
            stream.wait_stream(torch.tpu.current_stream())
        with torch.tpu.stream(stream):
            y = x.sin()
        return y.tanh()

    x = random(7, 3).requires_grad_()
    expected = x.sin().tanh(), torch.autograd.grad(x.sin().tanh().sum(), x)
    for stream in (torch.tpu.Stream(), torch.tpu.Stream(pinned="sc"), None):
        with torch.tpu.explain() as explanation:
            own = moved(x)
            y = function(stream, own)
            assert_same((y, torch.autograd.grad(y.sum(), own)), expected)
        offloaded = {"sine", "cosine"} if stream is not None and stream.is_sparse else set()
        assert offloaded_in("".join(programs_in(explanation))) == offloaded
        assert torch.tpu.current_stream() == torch.tpu.default_stream()


@for_each_target("v5e-1", "v6e-1")
def test_compilers_accept_the_ops(target):
    stream = torch.tpu.Stream(pinned="sc")

    def offloaded_take(table, ids):
        with torch.tpu.stream(stream):
            return table.index_select(0, ids)

    cases = [lookup_for(2), *(update_for(*each) for each in OPTIMIZERS), *other_ops().values()]
    for function, inputs in (*cases, (offloaded_take, (random(1024, 128), IDS.int()))):
        assert torch.tpu.offline.compile(function, inputs, target).fits
