"""Embedding tables as a script for TorchTPU has them: its preprocessing, minibatching, each chip, and several devices.

The packing follows jax-ml/jax-tpu-embedding 566086d, input_preprocessing_util.cc. The ops' signatures and custom calls
follow google-pytorch/torch_tpu 0b89c6e and 191a6f4, csrc/ops/experimental/sparse_dense_matmul.
"""

import pytest
import torch
import torch.nn.functional as F
from torch.tpu import ops

from systolic.tpu.ops._sparse_partitions import word_size
from tests.fake_machine import FakeMachine
from tests.ranks import assert_passed, run_ranks, thorough
from tests.sparse_embeddings import CSR, RATE, expected_state, preprocessed, random, state_for, update
from tests.support import assert_same, compiled, moved, run_python
from tests.tpu_text import custom_calls, text_for

PAD = 2**31 - 1
ROWS, WIDTH = 21, 16
IDS = torch.tensor([3, 3, 20, 0, 5, 5, 7, 3, 8, 5, 1, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20])
OFFSETS = torch.tensor([0, 4, 4, 5, 9, 9, 11, 21])
# Two samples for each of two cores, of a job that has four shards.
EXAMPLE = {
    "input_indices": torch.tensor([4, 1, 4, 8, 2, 7, 3, 11], dtype=torch.int32),
    "input_offsets": torch.tensor([0, 3, 4, 4, 8], dtype=torch.int32),
    "max_ids_per_partition": 8,
    "max_unique_ids_per_partition": 8,
    "suggested_coo_buffer_size": 64,
    "batch_size": 4,
    "combiner": "sum",
    "local_device_count": 1,
    "global_device_count": 2,
    "num_sc_per_device": 2,
    "sc_simd_width": 8,
    "hbm_word_size_in_4b": 8,
    "allow_id_dropping": False,
    "table_name": "items",
}


def preprocess(**changes):
    """As lists, with the entries as (place, id, sample, gain)."""
    result = torch.ops.tpu.preprocess_sparse_dense_matmul_input(**EXAMPLE | changes)
    assert all(each.dtype == (torch.float32 if name == "gains" else torch.int32) for name, each in result.items())
    lists = {name: each.tolist() for name, each in result.items()}
    entries = enumerate(zip(*(lists.pop(name) for name in CSR[1:]), strict=True))
    return lists | {"entries": [(place, *entry) for place, entry in entries if entry[0] != PAD]}


def test_preprocessing():
    assert preprocess() == {
        "row_pointers": [2, 9, *[16] * 6, 0, 0, 1, 11, *[16] * 4],
        "entries": [
            (0, 1, 0, 2),
            (1, 2, 1, 1),
            (8, 0, 0, 1),
            (32, 0, 1, 1),
            (40, 0, 1, 1),
            (41, 1, 1, 1),
            (42, 2, 1, 1),
        ],
        "max_ids_per_partition": [2, 1, 1, 3],
        "max_unique_ids_per_partition": [2, 1, 1, 3],
        "required_buffer_sizes": [16, 16],
        "dropped_id_count": [0],
    }
    assert preprocess(combiner="mean")["entries"][-1][-1] == 0.25
    assert preprocess(combiner="sqrtn")["entries"][-1][-1] == 0.5
    wide = preprocess(sc_simd_width=16, hbm_word_size_in_4b=16)
    assert wide["row_pointers"] == [2, 17, *[32] * 14, 0, 0, 1, 19, *[32] * 12]
    shared = preprocess(enable_minibatching=True, max_ids_per_partition=1)
    assert shared["row_pointers"] == [2, 9, *[16] * 6, 16, 16, 17, 27, *[32] * 4, *[0] * 16 * 63]
    assert [entry[0] for entry in shared["entries"]] == [0, 1, 8, 16, 24, 25, 26]
    both = preprocess(local_device_count=2, batch_size=2)
    assert (both["required_buffer_sizes"], both["entries"][-1]) == ([16, 8, 0, 16], (64 + 42, 2, 0, 1))
    bags = (EXAMPLE["input_indices"], EXAMPLE["input_offsets"])
    assert torch.ops.tpu.compute_sparse_dense_matmul_stats(*bags, 1, 1) == (7, 7)


@pytest.mark.parametrize(
    ("changes", "places"),
    [
        ({"max_ids_per_partition": 1}, [0, 8, 32, 40]),
        ({"max_unique_ids_per_partition": 2}, [0, 1, 8, 32, 40, 41]),
        ({"suggested_coo_buffer_size": 16}, [0, 1, 8]),
    ],
)
def test_ids_are_dropped_only_when_that_is_allowed(changes, places):
    result = preprocess(**changes, allow_id_dropping=True)
    assert ([entry[0] for entry in result["entries"]], result["dropped_id_count"]) == (places, [7 - len(places)])
    assert result["max_ids_per_partition"] == [2, 1, 1, 3]
    with pytest.raises(ValueError, match=f"{next(iter(changes))} of table 'items' is .*, but this batch needs 3"):
        preprocess(**changes)


@pytest.mark.parametrize(
    ("error", "message", "changes"),
    [
        (TypeError, "int32 or int64", {"input_indices": torch.ones(8)}),
        (IndexError, "run from -11", {"input_indices": -EXAMPLE["input_indices"]}),
        (ValueError, "within 8 ids", {"input_offsets": torch.tensor([0, 1, 9])}),
        (ValueError, "3 samples must be a positive multiple", {"input_offsets": torch.arange(4)}),
        (ValueError, "batch_size is 6", {"batch_size": 6}),
        (ValueError, "combiner must be", {"combiner": "max"}),
        (ValueError, "num_sc_per_device must be positive", {"num_sc_per_device": 0}),
        (ValueError, "fewer than the 4 local", {"local_device_count": 4}),
        (ValueError, "must be 8 or 16", {"sc_simd_width": 0}),
    ],
)
def test_preprocessing_refuses(error, message, changes):
    with pytest.raises(error, match=message):
        preprocess(**changes)


def test_preprocessing_needs_no_import_and_starts_no_device():
    run_python("""
        import torch
        assert torch.ops.tpu.compute_sparse_dense_matmul_stats(torch.arange(4), torch.arange(5), 1, 2) == (1, 1)
        assert not torch.tpu.is_initialized()
    """)


def sharded(table):
    return ops.shard_embedding_table(table).to("tpu")


@pytest.mark.parametrize("is_minibatched", [False, True])
def test_values_of_a_lookup(is_minibatched, fresh_dynamo):
    most, table, grad = 2 if is_minibatched else 32, random(ROWS, WIDTH).requires_grad_(), random(8, WIDTH)
    expected, csr = F.embedding_bag(IDS, table, OFFSETS), moved(preprocessed(IDS, OFFSETS, most, is_minibatched))
    expected = expected, ops.shard_embedding_table(*torch.autograd.grad(expected, table, grad))

    def look_up(own):
        return ops.sparse_dense_matmul(*csr, own, 8, most, most, enable_minibatching=is_minibatched)

    for function in (look_up, compiled(look_up)):
        own = sharded(table.detach()).requires_grad_()
        actual = function(own)
        assert_same((actual, *torch.autograd.grad(actual, own, moved(grad))), expected)
    with pytest.raises(RuntimeError, match="are not a packing"):
        ops.sparse_dense_matmul(*csr, own, 8, most, most, enable_minibatching=not is_minibatched)


@pytest.mark.parametrize("is_minibatched", [False, True])
@pytest.mark.parametrize("name", ["sgd", "adagrad", "adam"])
def test_values_of_an_update(name, is_minibatched):
    most, state, grad = 2 if is_minibatched else 32, state_for(name, name == "adam", ROWS, WIDTH), random(8, WIDTH)
    csr, others = moved(preprocessed(IDS, OFFSETS, most, is_minibatched)), moved((grad, torch.tensor(RATE)))
    actual = update(name, csr, (8, most, most), list(map(sharded, state)), *others, enable_minibatching=is_minibatched)
    assert_same(actual, list(map(ops.shard_embedding_table, expected_state(name, state, IDS, OFFSETS, grad))))


def test_values_of_our_own_packing_and_of_that_for_another_chip():
    table = random(ROWS, WIDTH)
    csr, limits = ops.pack_embedding_bags(IDS, ROWS, OFFSETS).to("tpu")
    assert_same(ops.sparse_dense_matmul(*csr, sharded(table), *limits), F.embedding_bag(IDS, table, OFFSETS))
    settings = {
        "global_device_count": 1,
        "num_sc_per_device": ops.sparse_core_count(),
        "suggested_coo_buffer_size": 128,
    }
    expected = F.embedding_bag(EXAMPLE["input_indices"], table, EXAMPLE["input_offsets"][:-1], mode="sum")
    for size in (8, 16):
        chip = {"sc_simd_width": size, "hbm_word_size_in_4b": size}
        result = torch.ops.tpu.preprocess_sparse_dense_matmul_input(**EXAMPLE | settings | chip)
        actual = ops.sparse_dense_matmul(*moved([result[name] for name in CSR]), sharded(table), 4, 8, 8)
        if size >= word_size():
            assert_same(actual, expected)
        else:
            with pytest.raises(RuntimeError, match="multiple of 16"):
                actual.cpu()


def test_the_calls_with_minibatching():
    def step(*given):
        csr, state, rate = given[:4], given[4:6], given[6]
        grad = ops.sparse_dense_matmul(*csr, state[0], 8, 2, 2, True)
        return update("adagrad", csr, (8, 2, 2), state, grad, rate, enable_minibatching=True)

    inputs = (*preprocessed(IDS, OFFSETS, 2, True), *state_for("adagrad", True, 32, WIDTH), torch.tensor(RATE))
    lookup, step = custom_calls(text_for("tpu7x-2", step, *inputs))
    first = [f"tensor<{each}>" for each in ("2048xi32", "256xi32", "256xi32", "256xf32", "i32", "32x16xf32")]
    assert lookup["call_target_name"] == "SparseDenseMatmulWithMinibatchingOp"
    assert lookup["operands"] == [*first, "tensor<8x16xf32>"]
    assert step["call_target_name"] == "SparseDenseMatmulGradOptimizerUpdateWithMinibatchingOp"
    assert step["operands"] == [*first, "tensor<32xf32>", "tensor<8x16xf32>", "tensor<f32>", "tensor<f32>"]


@pytest.mark.slow
@pytest.mark.parametrize("version", [pytest.param("v5p", marks=thorough), "v7", pytest.param("v8t", marks=thorough)])
def test_each_chip_runs_its_own_calls(version, tmp_path):
    machine = FakeMachine(tmp_path, version, 1)
    machine.run_pytest(__file__, "-k", "test_values")
    assert int(machine.report()["sparse_calls"]) >= 10


@pytest.mark.slow
@pytest.mark.parametrize("count", [2, pytest.param(4, marks=thorough)])
def test_tables_in_a_job_on_the_host(count):
    assert_passed(*run_ranks(count, "-m", "tests.ranks.sparse_core"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("version", "count", "topology"),
    [("v6e", 2, "2,1"), pytest.param("v7", 4, None, marks=thorough), pytest.param("v5e", 2, "2,1", marks=thorough)],
)
def test_tables_in_a_job_on_a_slice(version, count, topology, tmp_path):
    settings = {"TORCH_TPU_TOPOLOGY": topology} if topology else {}
    assert_passed(*FakeMachine(tmp_path, version, count).run_slice("sparse_core", **settings))
