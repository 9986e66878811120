"""torch.tpu.offline.trace_job: the programs of a job's ranks, as their text shows them."""

import dataclasses
import functools
import json
import re
import sys

import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.distributed import _functional_collectives as functional
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.tpu.offline import trace_job

from examples import trace_llama
from tests import versions
from tests.support import counted
from tests.test_offline import check

SMALL = trace_llama.Sizes(4, width=64, hidden=96, head=8, key_heads=2, vocabulary=48, length=16, tensor_parallel=2)


def llama(sizes, world_size, **options):
    return trace_job(functools.partial(trace_llama.build, sizes), world_size, **options)


def flops_of_a_layer(sizes):
    """Of its forward pass on one rank, but for attention itself."""
    weights = sizes.width * (2 * sizes.width + 2 * sizes.key_heads * sizes.head + 3 * sizes.hidden)
    return 2 * sizes.length * weights // sizes.tensor_parallel


def assert_gathers_overlap_the_layer_before(job, sizes):
    gathers = [each for each in job.collectives if each.kind == "all_gather"]
    gathers = [each for each in gathers if each.group_size == job.world_size // sizes.tensor_parallel]
    forward = [each.overlap_flops for each in gathers if "backward" not in each.source]
    backward = [each.overlap_flops for each in gathers if "backward" in each.source]
    # The embedding's and the first layer's come first. To overlap more than a layer would be to hold more.
    assert len(forward) == sizes.layers + 1
    assert len(set(forward[2:])) == 1
    assert 1 <= forward[2] / flops_of_a_layer(sizes) < 1.5
    assert len(backward) == sizes.layers
    assert min(backward) >= forward[2]


def test_a_layer_is_gathered_during_the_one_before():
    assert_gathers_overlap_the_layer_before(llama(SMALL, 8, ranks=[0]), SMALL)


def test_weights_that_are_gathered_one_by_one_each_overlap_a_product():
    def build():
        layers = [(torch.empty(4, 16, device="meta"), torch.empty(4, device="meta")) for _ in range(5)]
        x = torch.empty(8, 16, device="meta")

        def step():
            y = x
            for shards in layers:
                y = nn.functional.linear(
                    y, *(versions.functional_all_gather(each, 0, dist.group.WORLD) for each in shards)
                )
            return y

        return step

    job, product = trace_job(build, 4, ranks=[0]), 2 * 8 * 16 * 16
    assert [each.overlap_flops for each in job.collectives if each.nbytes == 16 * 16 * 4] == [0, *[product] * 4]
    # A bias is not needed until its own product has ended.
    assert [each.overlap_flops for each in job.collectives if each.nbytes == 16 * 4] == [product, *[2 * product] * 4]


def test_every_rank_has_the_same_program():
    hook = sys.excepthook
    with counted() as growth:
        job = llama(dataclasses.replace(SMALL, layers=1), 4, ranks=range(4))
    assert (job.ranks, job.differences, growth["launches"]) == ((0, 1, 2, 3), {}, 0)
    assert str(job).startswith("4 ranks, 4 traced: their programs are the same\n")
    assert (dist.is_initialized(), sys.excepthook) == (False, hook)


def test_uneven_shards_are_found_whichever_rank_comes_first():
    def build():
        model = fully_shard(nn.Linear(3, 7, bias=False, device="meta"), mesh=init_device_mesh("tpu", (4,)))
        optimizer, x = torch.optim.SGD(model.parameters()), torch.empty(2, 3, device="meta")
        return lambda: (model(x).sum().backward(), optimizer.step(), optimizer.zero_grad())

    assert list(trace_job(build, 4, ranks=range(4)).differences) == [3]
    assert list(trace_job(build, 4, ranks=[3, 1, 0]).differences) == [1, 0]
    assert re.search(r"cannot be fused\n  rank 0 has .*\n  rank 3 has .*\n.* does not divide", str(trace_job(build, 4)))


def test_another_op_is_found_with_its_line():
    def build():
        x = torch.empty(3, device="meta")
        return lambda: functional.all_reduce(x.sin() if dist.get_rank() else x.cos(), "sum", dist.group.WORLD) + 1

    line = f"{__file__}:{build.__code__.co_firstlineno + 2}"
    job = trace_job(build, 4096)
    first, second = job.differences[4095].splitlines()
    assert ("cosine" in first, first.endswith(line), ".sine" in second) == (True, True, True)
    assert job.to_dict()["collectives"] == (
        {"kind": "all_reduce", "group_size": 4096, "nbytes": 12, "overlap_flops": 0, "source": line},
    )


def test_what_a_loop_captures_is_waited_for_and_convolutions_count():
    @torch.compile(fullgraph=True)
    def grow(x, total):
        return torch.while_loop(lambda y: y.sum() < 9, lambda y: (y + total,), (x,))[0]

    def build():
        image, kernel, x = (torch.empty(each, device="meta") for each in ((2, 3, 8, 8), (5, 3, 3, 3), (4, 4)))

        def step():
            total = functional.all_reduce(x, "sum", dist.group.WORLD) * 2
            return grow(x, total) @ x, nn.functional.conv2d(image, kernel)

        return step

    (reduction,) = trace_job(build, 2, ranks=[1]).collectives
    assert reduction.overlap_flops == 2 * (2 * 5 * 6 * 6) * (3 * 3 * 3)


def test_bad_input_is_refused():
    with pytest.raises(TypeError, match="build must return the step"):
        trace_job(lambda: None, 2)
    with pytest.raises(ValueError, match="world_size must be"):
        trace_job(lambda: print, 0)
    with pytest.raises(ValueError, match="from 0 to 1"):
        trace_job(lambda: print, 2, ranks=[2])
    with pytest.raises(ValueError, match="the known ones are"):
        trace_job(lambda: print, 2, "v4-8")
    with pytest.raises(RuntimeError, match="this process has a group"):
        trace_job(lambda: trace_job(lambda: print, 2), 2)
    assert not dist.is_initialized()


@pytest.mark.parametrize("is_tied", [False, True])
def test_the_check_command(tmp_path, capsys, is_tied):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=2, vocab_size=1024, tie_word_embeddings=is_tied)
    config.save_pretrained(tmp_path)
    job = (tmp_path, "--train", "--fsdp", "--length", 16, "--ranks", 16, "--tensor-parallel")
    result = json.loads(check(capsys, *job, 2, "--json"))
    assert (result["job"]["ranks"], result["job"]["differences"]) == ([0, 15], {})
    kinds = {(each["kind"], each["group_size"]) for each in result["job"]["collectives"]}
    assert kinds == {("all_gather", 8), ("reduce_scatter", 8), ("all_reduce", 2), ("all_gather", 2)}
    assert result["job"]["argument_bytes"] == pytest.approx(3 * 2 * result["parameters"] / 16, rel=0.02)
    assert "does not divide the model's 2 heads" in check(capsys, *job, 4)
    assert "does not divide the count of devices, 16" in check(capsys, *job, 3)
    assert "need --fsdp" in check(capsys, tmp_path, "--ranks", 2)


@pytest.mark.slow
def test_llama_70b_on_256_ranks():
    sizes = trace_llama.Sizes()
    job = llama(sizes, 256, target="v6e-256")
    assert job.differences == {}
    assert job.argument_bytes == pytest.approx(3 * 4 * 70_553_706_496 / 256, rel=0.01)
    assert_gathers_overlap_the_layer_before(job, sizes)
