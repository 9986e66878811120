"""torch.profiler, from the core's own timeline, and the plugin's profiler through the strict plugin."""

import itertools
import json
import re
import socket
import sys

import pytest
import torch
from torch.profiler import ProfilerActivity, profile, schedule
from torch.tpu.profiler import TpuProfilerConfig

from systolic import testing
from systolic._base import protobuf
from tests.fake_machine import FakeMachine

BOTH = [ProfilerActivity.CPU, ProfilerActivity.TPU]


def events_of(profiler, folder):
    profiler.export_chrome_trace(str(path := folder / "trace.json"))
    return json.loads(path.read_text())["traceEvents"]


def test_device_time_is_charged_to_the_ops():
    x = torch.ones(512, 512).to("tpu")
    with profile(activities=BOTH) as profiler:
        (x @ x).cpu()
        x[0, :2] + 1
    times = {each.key: each.device_time_total for each in profiler.key_averages()}
    assert times["aten::matmul"] == times["aten::mm"] > 2 * times["aten::add"] > 0
    assert "Self TPU" in profiler.key_averages().table()


def test_the_older_profiler_and_the_keys_for_sorting(capfd):
    x = torch.ones(512, 512).to("tpu")
    with torch.autograd.profiler.profile(use_device="tpu") as profiler:
        x[0, :2] + 1
        (x @ x).cpu()
    averages = profiler.key_averages()
    assert {each.key: each.tpu_time_total for each in averages}["aten::mm"] > 0
    for key in ("{}_time_total", "self_{}_time_total", "self_{}_memory_usage"):
        assert averages.table(sort_by=key.format("tpu")) == averages.table(sort_by=key.format("device"))
    assert "ASSERT" not in capfd.readouterr().err


def test_each_program_compile_and_transfer_leads_to_its_op_and_its_line(tmp_path, mode):
    torch.tpu.init()
    testing.forget_programs()
    with profile(activities=BOTH, profile_memory=True) as profiler:
        line = sys._getframe().f_lineno
        x = torch.ones(3, 7).to("tpu")
        x.sin().cos().cpu()
    events = events_of(profiler, tmp_path)
    ops = {each["args"]["External id"]: each for each in events if each.get("cat") == "cpu_op"}
    work = [each for each in events if each.get("cat") in ("kernel", "gpu_memcpy", "privateuse1_driver")]
    found = {
        (
            re.sub(r" \(program \d+\)$", "", each["name"]),
            each["args"].get("ops"),
            ops[each["args"]["External id"]]["name"],
            each["args"]["source"],
        )
        for each in work
    }
    strict = mode == torch.tpu.EagerMode.DEFER_NEVER
    programs = [("sin", "aten::sin"), ("cos", "aten::cos")] if strict else [("sin, cos", "aten::copy_")]
    assert found == {
        ("Upload", None, "aten::copy_", f"{__file__}:{line + 1}"),
        ("Download", None, "aten::copy_", f"{__file__}:{line + 2}"),
        *((verb + ops, ops, op, f"{__file__}:{line + 2}") for verb in ("", "compile ") for ops, op in programs),
    }
    for each in work:
        assert each["ts"] >= ops[each["args"]["External id"]]["ts"]
        ends = {
            arrow["ph"] for arrow in events if arrow.get("cat") == "ac2g" and arrow["id"] == each["args"]["correlation"]
        }
        assert ends == {"s", "f"}
    memory = [each["args"]["Bytes"] for each in events if each["name"] == "[memory]" and each["args"]["Device Type"]]
    assert memory == [84, 84, 84, -84, -84]


def test_no_work_overlaps_other_work_in_its_row(tmp_path):
    x = torch.ones(61, 67).to("tpu")
    testing.forget_programs()
    with profile(activities=BOTH) as profiler:
        for function in (torch.sin, torch.erf, torch.tanh, torch.exp, torch.neg, torch.cos):
            function(x)
    events = [each for each in events_of(profiler, tmp_path) if each["pid"] == 0]
    rows = {each["tid"]: each["args"]["name"] for each in events if each["name"] == "thread_name"}
    work = sorted((each["tid"], each["ts"], each["dur"]) for each in events if each["ph"] == "X")
    assert sorted(rows[row] for row, *_ in work) == ["Compiles"] * 6 + ["Programs"] * 6
    for (row, begin, length), (next_row, next_begin, _) in itertools.pairwise(work):
        # The times are microseconds, rounded.
        assert row != next_row or 0 < length <= next_begin - begin + 0.01


def test_a_schedule_a_backward_pass_and_an_odd_file_name(tmp_path, mode):
    weight = torch.ones(4, device="tpu", requires_grad=True)
    step = compile("weight.exp().sum().backward()", 'a "quoted" \\ name\n', "exec")
    counts = []

    def count(profiler):
        programs = [each for each in events_of(profiler, tmp_path) if each.get("cat") == "kernel"]
        assert {each["args"]["source"] for each in programs} == {"a ?quoted? ? name?:1"}
        counts.append(len(programs))

    with profile(
        activities=BOTH, schedule=schedule(wait=1, warmup=1, active=2, repeat=2), on_trace_ready=count
    ) as profiler:
        for _ in range(8):
            exec(step, {"weight": weight})
            profiler.step()
    assert len(counts) == 2
    assert counts[0] == counts[1] > 1


def test_the_cpu_alone_records_nothing_of_the_device(tmp_path):
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        torch.ones(2, device="tpu").cpu()
    assert not [each for each in events_of(profiler, tmp_path) if each.get("cat") in ("kernel", "gpu_memcpy")]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"host_tracer_level": 4}, "from 0 to 3"),
        ({"worker_rank": 1}, "must be a str"),
        ({"worker_rank": "a:b"}, "nor hold any"),
        ({"experimental_options": {"a,b": 1}}, "nor hold any"),
        ({"experimental_options": {"a": 1.5}}, "an int, a bool or a str"),
    ],
)
def test_a_setting_that_makes_no_sense(settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        TpuProfilerConfig(**settings)


def test_a_tpus_own_profile_is_written_where_xprof_looks(tmp_path):
    from jax.profiler import ProfileData

    machine, folder = FakeMachine(tmp_path), tmp_path / "a, b: #c=d\n"
    machine.add_pci_device()
    code = f"""
        import torch
        from torch.profiler import ProfilerActivity, profile
        for options in ({{"unknown": 1}}, {{"mode": "a:b,c", "count": -1}}):
            config = torch.tpu.profiler.TpuProfilerConfig(
                host_tracer_level=3, run_dir={str(folder)!r}, worker_rank="7", experimental_options=options
            )
            with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.TPU], experimental_config=config) as taken:
                torch.ones(2, device="tpu").exp()
            assert sum(each.self_device_time_total for each in taken.key_averages()) > 0
    """
    assert "No .xplane.pb will be written: the plugin's profiler says: an option is unknown" in machine.run(code).stderr
    (path,) = folder.glob(f"plugins/profile/????_??_??_??_??_??/{socket.gethostname()}_7.xplane.pb")
    (plane,) = ProfileData.from_serialized_xspace(path.read_bytes()).planes
    assert (plane.name, [event.name for line in plane.lines for event in line.events]) == (
        "/device:TPU:0",
        ["fusion.1"],
    )
    options = protobuf.Message(bytes.fromhex(machine.report()["profile_options"]))
    advanced = {each.text(1): each.messages(2)[0] for each in options.messages(12)}
    assert (list(options.numbers(2)), advanced["mode"].text(1), list(advanced["count"].numbers(3))) == (
        [3],
        "a:b,c",
        [2**64 - 1],
    )
    assert machine.report()["closed"] == "1"
