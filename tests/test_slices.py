"""What libtpu asks of a job on many chips, as the strict plugin polices it. It names the source of each rule."""

import re

import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from systolic import _C
from systolic._offline import tracing
from tests import versions
from tests.fake_machine import FakeMachine
from tests.ranks import QUICK_COMPILES, assert_passed, thorough

TWO_SLICES = {
    "STRICT_TPU_SLICES": 2,
    "MEGASCALE_NUM_SLICES": 2,
    "TORCH_TPU_TOPOLOGY": "2,1,1",
    # The plugin only reads these addresses, which are those of one slice.
    "TORCH_TPU_SLICEBUILDER_ADDRESSES": "localhost:8476,localhost:8477",
}


def test_parts_of_a_slice_on_two_hosts(tmp_path):
    # 2.11 sorts the ranks of every group, and the last three cases are about their order.
    cases = ("ranks*", "sends*", *(("lone*", "siblings*", "a_stage*") if torch.__version__ >= "2.12" else ()))
    assert_passed(*FakeMachine(tmp_path, "v6e", 2).run_slice("subgroups", *cases, hosts=2, TORCH_TPU_TOPOLOGY="2,2,1"))


@pytest.mark.slow
@pytest.mark.parametrize("version", ["v7", pytest.param("v5e", marks=thorough)])
def test_parts_of_a_slice(tmp_path, version):
    assert_passed(*FakeMachine(tmp_path, version, 4).run_slice("subgroups", SYSTOLIC_TEST_CACHE_DIR=tmp_path / "cache"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"STRICT_TPU_PJRT_VERSION": 105, "NO_COPIES": 1},
        pytest.param({"STRICT_TPU_NO_SUBSLICES": 1}, marks=thorough),
        pytest.param(TWO_SLICES, marks=thorough),
    ],
    ids=["older_plugin", "refused_boxes", "two_slices"],
)
def test_parts_of_a_slice_without_subslices(tmp_path, settings):
    machine = FakeMachine(tmp_path, "v5e", 4)
    assert_passed(*machine.run_slice("subgroups", "lone*", "siblings*", "sends*", NO_BOXES=1, **settings))


@pytest.mark.slow
def test_kernels_over_the_mesh_of_a_subgroup(tmp_path):
    assert_passed(*FakeMachine(tmp_path, "v6e", 4).run_slice("kernels", "subgroups*"))


@pytest.mark.slow
def test_a_warmed_cache_serves_every_rank(tmp_path):
    warm = "import torch; torch.ones(3).to('tpu').cosh().cpu()"
    settings = {"TORCH_TPU_CHECK_TARGET": "v5e-4", "TORCH_TPU_WARM_CACHE": 1, "TORCH_TPU_CACHE_DIR": tmp_path / "cache"}
    FakeMachine(tmp_path).run(warm, **settings, **QUICK_COMPILES)
    machine = FakeMachine(tmp_path / "tpu", device_count=4)
    assert_passed(*machine.run_slice("warmed", SYSTOLIC_TEST_CACHE_DIR=tmp_path / "cache"))


@pytest.mark.slow
def test_long_lists_of_parameters_are_tupled(tmp_path):
    code = """
        import torch
        for count in (2000, 2001):
            parts = [torch.tensor([place]).to("tpu") for place in range(count)]
            with torch.tpu.graph(graph := torch.tpu.TPUGraph()):
                total = sum(parts[1:], parts[0])
            graph.replay()
            assert total.item() == sum(range(count))
    """
    machine = FakeMachine(tmp_path, device_count=1)
    machine.run(code, STRICT_TPU_LATENCY_US=0, **QUICK_COMPILES)
    assert machine.report()["tupled_programs"] == "1"


def test_a_plugin_older_than_the_header_is_refused(tmp_path):
    result = FakeMachine(tmp_path, device_count=1).run(
        "import torch; torch.tpu.init()", check=False, STRICT_TPU_PJRT_VERSION=80
    )
    assert "implements PJRT 0.80, but Systolic needs 0.81 or a later 0.x" in result.stderr


def aliases(rank, count, *lists):
    """The lines before the module, in the program of a rank that reduces over each of these groups."""
    dist.init_process_group("fake", rank=rank, world_size=count, store=FakeStore())
    try:
        groups = [versions.new_group(ranks)[0] for ranks in lists]

        def step(x):
            for group in groups:
                dist.all_reduce(x, group=group)

        text = tracing.trace(step, [torch.empty(2, device="meta")], {}).recorded.stablehlo(_C.PRINT_FOR_TPU)
    finally:
        dist.destroy_process_group()
    return re.findall(r"^#\w+ = (?:dense<)?([^>:]*[^>: ])", text, re.MULTILINE)


def test_offline_one_group_is_all_of_a_program():
    assert aliases(2, 8, [6, 2, 3]) == ["3", "[[0, 1, 2]]"]


@versions.needs_torch("2.12", "sorts the ranks of every group")
def test_offline_siblings_are_taken_for_the_axes_of_a_mesh():
    expected = ["4", "[[0, 1], [2, 3]]", "[[2, 0], [3, 1]]"]
    assert aliases(0, 8, [0, 1], [2, 0]) == aliases(7, 8, [6, 7], [7, 5]) == expected
    assert aliases(1, 4, [1, 2], [0, 1, 2, 3]) == ["4", "[[0, 1], [2, 3]]", "[[0, 2, 3, 1]]"]
    with pytest.raises(NotImplementedError, match="needs each one's size to divide the count of devices"):
        aliases(1, 4, [1, 2], [0, 1, 2])
