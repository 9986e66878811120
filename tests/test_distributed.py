"""tpu_dist, with real processes. The programs that they run are in tests/ranks."""

import itertools
import json
import re
import signal

import pytest
import torch
from torch.tpu.distributed import topology_aware_mesh

from tests.fake_machine import FakeMachine
from tests.ranks import IS_THOROUGH, assert_passed, resume, run_ranks, thorough, torchrun
from tests.ranks.hosts import on_two_hosts
from tests.support import for_each_target, run_python


def machine_with(count, folder):
    machine = FakeMachine(folder)
    for _ in range(count):
        machine.add_pci_device()
    return machine


@pytest.mark.parametrize("count", [2, pytest.param(4, marks=thorough)])
def test_collectives(count):
    assert_passed(torchrun(count, "-m", "tests.ranks.collectives"))


@pytest.mark.parametrize("count", [2, pytest.param(4, marks=thorough)])
def test_fusing(count):
    assert_passed(torchrun(count, "-m", "tests.ranks.fusing"))


@pytest.mark.parametrize(
    ("count", "cases"),
    [(2, ["remote*"]), pytest.param(2, ["*"], marks=thorough), pytest.param(4, ["*"], marks=thorough)],
)
def test_kernels_over_a_mesh(count, cases):
    assert_passed(*run_ranks(count, "-m", "tests.ranks.kernels", *cases))


@pytest.mark.slow
def test_sparse_tensors():
    assert_passed(*run_ranks(2, "-m", "tests.ranks.sparse"))


@pytest.mark.slow
def test_what_scripts_for_cuda_do():
    assert_passed(*run_ranks(2, "-m", "tests.ranks.cuda_scripts"))


def test_windows():
    assert_passed(*run_ranks(2, "-m", "tests.ranks.windows"))


def test_torchcomms():
    assert_passed(*run_ranks(2, "-m", "tests.ranks.communicators"))


@pytest.mark.parametrize("module", ["windows", "communicators"])
@pytest.mark.slow
def test_windows_and_torchcomms_in_a_slice(module, tmp_path):
    assert_passed(*FakeMachine(tmp_path, "v5e", 2).run_slice(module, TORCH_TPU_TOPOLOGY="2,1"))


def test_a_mesh_follows_the_ranks_wherever_their_devices_lie(tmp_path):
    assert_passed(*machine_with(2, tmp_path).run_slice("kernels", "positions*", TORCH_TPU_TOPOLOGY="2,1"))


@pytest.mark.slow
def test_faults():
    *survivors, killed = run_ranks(3, "-m", "tests.ranks.faults")
    assert_passed(*survivors)
    assert killed.returncode == -signal.SIGKILL, killed.stdout


@pytest.mark.parametrize(
    ("count", "cases"),
    [
        (2, ["ddp_strict", "fsdp_spmd", "tensor_parallel_compiled", "pipeline_fuse", "zero_bubble*", "attribution*"]),
        pytest.param(2, ["*"], marks=thorough),
        pytest.param(4, ["*"], marks=thorough),
    ],
)
@pytest.mark.slow
def test_training(count, cases):
    assert_passed(torchrun(count, "-m", "tests.ranks.training", *cases))


@pytest.mark.parametrize(("count", "cases"), [(2, "a_step*"), pytest.param(2, "*", marks=thorough)])
@pytest.mark.slow
def test_single_trace_trainer_on_dtensors(count, cases):
    assert_passed(torchrun(count, "-m", "tests.ranks.single_trace", cases))


@pytest.mark.slow
def test_no_rank_takes_anothers_graph_from_the_cache(tmp_path):
    for _ in ("cold", "warm"):
        assert_passed(
            *run_ranks(2, "-m", "tests.ranks.training", "traced_sharding_compiled", TORCHINDUCTOR_CACHE_DIR=tmp_path)
        )


def assert_resumes(count, folder):
    resumed = torchrun(count, "-m", "tests.ranks.resume", folder)
    assert_passed(resumed)
    assert [f"step {number} is saved" in resumed.stdout for number in range(4)] == [False, False, True, True]


@pytest.mark.slow
def test_a_killed_rank_ends_the_job_and_it_resumes(tmp_path):
    survivor, killed = run_ranks(2, "-m", "tests.ranks.resume", tmp_path)
    assert (survivor.returncode, killed.returncode) == (1, -signal.SIGKILL), survivor.stdout
    assert "DistBackendError: " in survivor.stdout
    assert "the connection to rank 1 is lost" in survivor.stdout
    assert_resumes(2, tmp_path)


@pytest.mark.parametrize(
    ("each", "cases"),
    [
        (1, ["ddp_fuse"]),
        pytest.param(2, ["two_*"], marks=thorough, id="two axes"),
        pytest.param(2, ["[!t]*", "t[!w]*"], marks=thorough, id="the rest"),
    ],
)
@pytest.mark.slow
def test_two_hosts(each, cases):
    result = on_two_hosts(each, "tests.ranks.training", *cases)
    assert_passed(result)
    assert f"rank {2 * each - 1} passed" in result.stdout


@pytest.mark.parametrize(
    ("each", "scheme", "later_count"),
    [
        (1, "fsdp", 1),
        pytest.param(2, "two_dimensions", 2, marks=thorough),
        pytest.param(2, "two_stages", 2, marks=thorough),
    ],
)
@pytest.mark.slow
def test_a_host_that_is_cut_off_ends_the_job_and_it_resumes_on_fewer_ranks(tmp_path, each, scheme, later_count):
    result = on_two_hosts(each, "tests.ranks.resume", tmp_path, scheme, "cut_off")
    assert result.returncode == 1, result.stdout
    failures = re.findall(r"^rank (\d) raised (\w+) (\S+) s after the cut: (.*)", result.stdout, re.MULTILINE)
    print(*failures, sep="\n")
    # torchrun ends a host's other ranks as soon as one has failed.
    assert {int(rank) // each for rank, *_ in failures} == {0, 1}, result.stdout
    for _, kind, seconds, message in failures:
        assert kind == "DistBackendError"
        assert re.search(r"of \w+\[.*rank \d", message)
        # A rank first computes up to its next collective. The store's and Gloo's own timeouts are five minutes.
        assert float(seconds) < 1.5 * resume.TIMEOUT.total_seconds()
    assert_resumes(later_count, tmp_path)


@pytest.mark.parametrize(
    "program",
    [
        ("collectives", "views*", "rooted", "broadcast*"),
        pytest.param(("kernels", "whole*", "positions*", "fused*", "an_abstract*"), marks=thorough),
        pytest.param(("collectives",), marks=thorough),
        pytest.param(
            ("training", "two_dimensions_*", "ddp_fuse", "fsdp_spmd", "traced_sharding_compiled_spmd"), marks=thorough
        ),
        pytest.param(("training", "two_stages_fuse"), marks=thorough),
    ],
)
@pytest.mark.slow
def test_the_forms_for_a_tpu_give_the_same_values(tmp_path, program):
    assert_passed(*machine_with(4, tmp_path).run_slice(*program))


def test_a_tpu_that_waits_for_a_missing_rank_is_given_up(tmp_path):
    assert_passed(*machine_with(2, tmp_path).run_slice("slice_faults", TORCH_TPU_TOPOLOGY="2,1"))


@for_each_target("v5e-4,v6e-8")
def test_compilers_accept_each_collective(target):
    cases = ("each*", "rooted", "lists", "broadcast*") if IS_THOROUGH else ("lists",)
    assert_passed(
        torchrun(4 if IS_THOROUGH else 2, "-m", "tests.ranks.collectives", *cases, TORCH_TPU_CHECK_TARGET=target)
    )


OFFLINE = """
    import json, re, torch, torch.distributed as dist
    from torch.testing._internal.distributed.fake_pg import FakeStore
    from tests.ranks import training
    from tests.ranks.model import optimizer_for, transformer

    for count in (4, 16):
        dist.init_process_group("fake", rank=1, world_size=count, store=FakeStore())
        training.mesh_of.cache_clear()
        scheme = training.fsdp(transformer("meta", 64))
        step = training.stepper(scheme, optimizer_for(scheme.model))
        tokens = torch.zeros(2, 6, dtype=torch.int64)
        first, again = (torch.tpu.offline.compile(step, (tokens, tokens), f"v5e-{count}") for _ in range(2))
        assert first.stablehlo == again.stablehlo and all(weight.is_meta for weight in scheme.model.parameters())
        state = 3 * 4 * sum(weight.numel() for weight in scheme.model.parameters())
        counts = [first.stablehlo.count(f"stablehlo.{name}") for name in ("all_gather", "reduce_scatter")]
        scalars = 4 * int(re.search(r"tensor<([0-9]+)xui32>[)] -> ", first.stablehlo)[1])
        print(json.dumps([(first.argument_bytes - scalars) * count / state, first.output_bytes, *counts]))
        try:
            torch.tpu.offline.compile(step, (tokens, tokens), "v5e-8")
        except ValueError as error:
            assert f"span {count} ranks, but v5e-8 has 8 devices" in str(error)
        else:
            raise AssertionError("a target of another size was accepted")
        dist.destroy_process_group()
"""


@pytest.mark.slow
def test_a_sharded_step_is_compiled_offline_for_a_whole_slice(tmp_path):
    lines = FakeMachine(tmp_path).run(OFFLINE, STRICT_TPU_SLICE_DEVICES=16).stdout.splitlines()
    assert len(lines) == 2
    for share, output_bytes, gathers, scatters in map(json.loads, lines):
        assert share == pytest.approx(1, rel=0.02)
        assert output_bytes < 4096
        # Each block is gathered again for the backward pass.
        assert (gathers, scatters) == (5, 3)


@thorough
@pytest.mark.slow
def test_all_256_ranks_of_a_llama_70b_layer_have_one_program():
    """test_offline_jobs.py compares the first and the last at the model's whole depth."""
    code = """
        import torch
        from examples.trace_llama import Sizes, build

        job = torch.tpu.offline.trace_job(lambda: build(Sizes(layers=1)), 256, "v6e-256", ranks=range(256))
        assert (len(job.ranks), job.differences) == (256, {}), job
    """
    run_python(code, timeout=1800)


@pytest.fixture
def slices(monkeypatch):
    def describe(topology, count):
        monkeypatch.setenv("TORCH_TPU_TOPOLOGY", topology)
        monkeypatch.setenv("WORLD_SIZE", str(count))
        monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")

    return describe


@pytest.mark.parametrize("shape", [(32,), (4, 8), (8, 4), (2, 16), (2, 2, 8)])
def test_the_busiest_axis_runs_between_neighbours(slices, shape):
    slices("4,8", 32)
    mesh = topology_aware_mesh(shape, allow_split_physical_axes=True)
    assert (mesh.shape, mesh.dtype, sorted(mesh.flatten().tolist())) == (shape, torch.int64, list(range(32)))
    for row in mesh.flatten(0, -2).tolist() if len(shape) > 1 else [mesh.tolist()]:
        assert all(abs(a % 4 - b % 4) + abs(a // 4 - b // 4) == 1 for a, b in itertools.pairwise(row))


def test_the_outermost_axis_lies_across_slices(slices):
    slices("2,2", 8)
    assert (topology_aware_mesh((1, 4, 2)) // 4).tolist() == [[[0, 0], [0, 0], [1, 1], [1, 1]]]
    assert (topology_aware_mesh((2, 2), dcn_mesh_shape=(1, 2)) // 4).tolist() == [[0, 0, 1, 1]] * 2


def test_a_mesh_can_keep_each_host_together(slices):
    slices("2,8", 16)
    assert (topology_aware_mesh((2, 8), contiguous_submeshes=True) // 4).tolist() == [[0, 0, 1, 1, 2, 2, 3, 3]] * 2


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((2, 16), {}, "allow_split_physical_axes"),
        ((3, 3), {}, "than the job's 32"),
        ((-1, 8), {}, "a positive int for each axis"),
        ((4, 4), {"dcn_mesh_shape": (2, 1)}, "the job has 1 slices"),
    ],
)
def test_a_mesh_that_makes_no_sense(slices, shape, options, message):
    slices("4,8", 32)
    with pytest.raises(ValueError, match=message):
        topology_aware_mesh(shape, **options)


def test_one_process_and_bad_settings():
    code = """
        import os, pytest, torch, torch.distributed as dist
        start = lambda backend: dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        os.environ["TORCH_TPU_SPMD_HANDSHAKE_STAGE"] = "sometimes"
        with pytest.raises(ValueError, match="TORCH_TPU_SPMD_HANDSHAKE_STAGE must be one of"):
            start("tpu_dist")
        os.environ["TORCH_TPU_SPMD_HANDSHAKE_STAGE"] = " off"
        for backend in ("tpu_dist", "tpu", "cpu:gloo,tpu:tpu_dist", "cpu:gloo,tpu:tpu", None):
            start(backend)
            assert dist.get_default_backend_for_device("tpu") == "tpu_dist"
            dist.all_reduce(x := torch.ones(2, device="tpu"), dist.ReduceOp.AVG)
            assert x.tolist() == [1, 1]
            dist.destroy_process_group()
    """
    assert "Warning" not in run_python(code, {"GLOO_SOCKET_IFNAME": "lo"}).stderr
