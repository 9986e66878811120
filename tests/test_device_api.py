"""torch.accelerator, and the device parts of torch.tpu."""

import gc

import pytest
import torch
import torch.nn.functional as F
from torch.distributed._shard.metadata import ShardMetadata

from systolic import testing
from tests.support import counted

MIB = 1 << 20


def test_selecting_the_device():
    assert (torch.tpu.device_count(), torch.tpu.current_device(), torch.accelerator.current_device_index()) == (1, 0, 0)
    with torch.tpu.device("tpu:0"), torch.accelerator.device_index(0), torch.tpu.device_of(torch.ones(1)):
        assert torch.ones(1).tpu().device == torch.device("tpu", 0)
    for select in (torch.tpu.set_device, torch.tpu.device, torch.accelerator.set_device_index, torch.tpu.get_rng_state):
        with pytest.raises(ValueError, match="one process for each device"):
            select(1)


def test_a_shard_is_placed_on_the_device_that_its_rank_sees():
    def device_of(placement):
        return ShardMetadata([0], [4], placement).placement.device()

    assert device_of("rank:3/tpu:1") == device_of("rank:3/tpu") == torch.ones(1, device="tpu").device
    assert device_of("rank:3/cuda:1") == torch.device("cuda", 1)


def test_properties_do_not_pretend_to_be_a_tpus():
    properties = torch.tpu.get_device_properties()
    assert (torch.tpu.runtime(), properties.name) == ("host", torch.tpu.get_device_name())
    assert "TPU" not in properties.name
    assert (properties.version, properties.topology()) == (None, (1, 1, 1))
    assert properties.total_memory == torch.accelerator.get_memory_info()[1] > 0
    assert torch.bfloat16 in torch.accelerator.get_device_capability()["supported_dtypes"]


def test_memory_statistics_follow_the_buffers(mode):
    gc.collect()
    torch.accelerator.synchronize()
    torch.accelerator.reset_peak_memory_stats()
    start, free = torch.accelerator.memory_allocated(), torch.accelerator.get_memory_info()[0]

    def megabytes():
        torch.accelerator.synchronize()
        return [(read() - start) / MIB for read in (torch.tpu.memory_allocated, torch.tpu.max_memory_allocated)]

    x = torch.ones(MIB).to("tpu")
    assert megabytes() == [4, 4]
    view = x[1:]
    x.add_(1)
    assert megabytes() == [4, 4]
    y, blank = x * 2, torch.empty(MIB, device="tpu")
    assert megabytes() == [12, 12]
    assert torch.accelerator.get_memory_info()[0] == free - 12 * MIB
    del x, y, view, blank
    torch.accelerator.empty_cache()
    assert megabytes() == [0, 12]
    assert torch.accelerator.memory_reserved() == start
    torch.accelerator.reset_peak_memory_stats()
    assert megabytes() == [0, 0]


def test_streams(mode):
    side = torch.tpu.Stream(pinned="SparseCore")
    assert (side.is_sparse, side.is_dense, torch.tpu.default_stream().stream_id) == (True, False, 0)
    side.wait_stream(torch.tpu.current_stream())
    with torch.tpu.stream(side), torch.tpu.stream(None):
        assert torch.accelerator.current_stream().stream_id == side.stream_id
        assert torch.tpu.current_stream().is_sparse
        y = torch.ones(3, device="tpu") * 2
        y.record_stream(side)
    assert torch.tpu.current_stream() == torch.tpu.default_stream()
    torch.tpu.current_stream().wait_event(side.record_event())
    side.synchronize()
    assert side.query()
    assert y.tolist() == [2, 2, 2]
    with pytest.raises(ValueError, match="tensorcore"):
        torch.tpu.Stream(pinned="gpu")


@pytest.mark.parametrize("make", [torch.tpu.Event, torch.Event])
def test_events(mode, make):
    start, end = make(enable_timing=True), make(enable_timing=True)
    end.synchronize()
    assert isinstance(end, torch.tpu.Event)
    assert end.query()
    x = torch.ones(512, 512).to("tpu")
    start.record()
    y = x @ x
    end.record()
    end.synchronize()
    assert start.query()
    assert testing.buffer_extents(y) == (512, 512)
    assert start.elapsed_time(end) > 0
    with pytest.raises(ValueError, match="enable_timing"):
        make().elapsed_time(end)


def test_pinned_memory_and_non_blocking_copies(mode):
    source = torch.arange(6.0).pin_memory()
    assert source[2:].is_pinned()
    assert not torch.ones(2).is_pinned()
    uploaded = source.to("tpu", non_blocking=True)
    source.zero_()
    downloaded = (uploaded + 1).to("cpu", non_blocking=True)
    torch.accelerator.synchronize()
    assert downloaded.tolist() == [1, 2, 3, 4, 5, 6]
    (batch,) = torch.utils.data.DataLoader(torch.ones(2, 3), 2, pin_memory=True)
    if torch.__version__ >= "2.12":
        torch.accelerator.empty_host_cache()
    assert batch.is_pinned()


def test_random_state_saves_and_restores(mode):
    ones = torch.ones(64).to("tpu")
    torch.manual_seed(11)
    state = torch.tpu.get_rng_state()
    assert (state.dtype, state.shape, torch.tpu.initial_seed()) == (torch.uint8, (16,), 11)
    first, second = F.dropout(ones).tolist(), F.dropout(ones).tolist()
    torch.tpu.set_rng_state(state)
    assert F.dropout(ones).tolist() == first != second
    own = [torch.randn(4, device="tpu", generator=torch.Generator("tpu").manual_seed(3)).tolist() for _ in range(2)]
    assert own[0] == own[1]
    assert F.dropout(ones).tolist() == second
    with pytest.raises(RuntimeError, match=r"torch\.Generator"):
        torch.randn(4, device="tpu", generator=torch.Generator())


def test_compiler_options_nest_and_are_part_of_the_key():
    options = torch.tpu.compiler.custom_compiler_options
    x = torch.ones(13).to("tpu")
    testing.forget_programs()
    with counted() as growth:
        x.exp()
        with options({"xla_optimization_level": "O1"}):
            x.exp()
            with options({"xla_optimization_level": "O2"}):
                x.exp()
            x.exp()
        with options({"xla_optimization_level": "O2"}):
            x.exp()
    assert growth["programs"] == 3
    with pytest.raises(ValueError, match="O3"), options({"xla_optimization_level": "fast"}):
        pass


def test_excess_precision_is_off_unless_asked_for():
    def new_programs():
        with counted() as growth:
            torch.ones(2).bfloat16().to("tpu").neg()
        return growth["programs"]

    testing.forget_programs()
    assert (torch.tpu.allow_excess_precision, new_programs(), new_programs()) == (False, 1, 0)
    torch.tpu.allow_excess_precision = True
    try:
        assert (torch.tpu.allow_excess_precision, new_programs()) == (True, 1)
    finally:
        torch.tpu.allow_excess_precision = False


def test_a_layout_changes_the_buffer_but_not_the_values(mode):
    x = torch.randn(2, 3, 4)
    with torch.tpu.LayoutContext(torch.tpu.TpuLayout([1, 0, 2])):
        laid_out, padded, vector = x.to("tpu"), testing.upload_padded(x, [1]), x[0, 0].to("tpu")
    assert torch.tpu.get_device_layout_if_materialized(laid_out) == ([1, 0, 2], [], 0)
    assert torch.tpu.get_device_layout_if_materialized(vector) == ([0], [], 0)
    assert torch.tpu.get_device_layout_if_materialized(torch.empty(2, device="tpu")) is None
    for tensor in (laid_out, padded):
        assert torch.equal(tensor.cpu(), x)
        assert torch.equal(tensor[1, :, 2].cpu(), x[1, :, 2])
        torch.testing.assert_close(tensor.mul_(2).sum(1).cpu(), x.sum(1) * 2)
    with pytest.raises(TypeError):
        torch.tpu.LayoutContext([1, 0])
    with pytest.raises(ValueError, match="once"):
        torch.tpu.LayoutContext(torch.tpu.TpuLayout([1, 1]))
