"""XProf reads the file that a profile leaves. Its one event comes from the strict plugin."""

import json

from xprof.convert import raw_to_tool_data

from tests.fake_machine import FakeMachine


def test_xprof_shows_the_plugins_events(tmp_path):
    machine = FakeMachine(tmp_path)
    machine.add_pci_device()
    code = """
        import torch
        from torch.profiler import ProfilerActivity, profile
        with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.TPU]):
            torch.ones(2, device="tpu").exp()
    """
    machine.run(code, TORCH_TPU_PROFILER_OUTPUT_DIR=tmp_path / "logs")
    paths = list(map(str, tmp_path.glob("logs/plugins/profile/*/*.xplane.pb")))
    assert "trace_viewer@" in raw_to_tool_data.xspace_to_tool_names(paths)
    trace, _ = raw_to_tool_data.xspace_to_tool_data(paths, "trace_viewer", {})
    events = json.loads(trace)["traceEvents"]
    assert [(each["name"], each["dur"]) for each in events if each.get("ph") == "X"] == [("fusion.1", 10)]
    assert {"/device:TPU:0", "XLA Ops"} <= {each["args"].get("name") for each in events if each.get("ph") == "M"}
