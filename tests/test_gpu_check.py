"""The driver of `make gpu-check`, with small commands for its jobs. CI also runs the real ones, on the host."""

import importlib.metadata
import json
import sys
import textwrap
import time

from benchmarks.gpu_check import jobs, plan, report


def job(folder, name, code, **settings):
    return jobs.Job(name, [sys.executable, "-c", textwrap.dedent(code), folder / name], folder / name, **settings)


def run(own, seconds=60):
    jobs.run(own, 8, time.monotonic() + seconds, lambda: None)
    return [each.state for each in own]


def test_a_failure_or_a_hang_costs_only_what_depends_on_it(tmp_path):
    crash, hang = job(tmp_path, "crash", "import os; os.abort()"), job(tmp_path, "hang", "input()")
    later = [job(tmp_path, f"after {each.name}", "", after=each) for each in (crash, hang)]
    states = run([crash, hang, *later, job(tmp_path, "sound", "")], seconds=5)
    assert states == [jobs.FAILED, jobs.TIMED_OUT, jobs.NOT_RUN, jobs.NOT_RUN, jobs.PASSED]
    assert "ended by signal 6" in crash.log.read_text()
    for each in (crash, *later):
        each.copy_files(tmp_path / "kept")
    assert [path.read_text() for path in (tmp_path / "kept").iterdir()] == [crash.log.read_text()]


def test_the_others_are_paused_while_one_is_timed(tmp_path):
    other = """
        import os, pathlib, sys, time
        pathlib.Path(sys.argv[1] + ".new").write_text(str(os.getpid()))
        os.rename(sys.argv[1] + ".new", sys.argv[1])
        while not pathlib.Path(sys.argv[1]).with_name("timed.json").exists():
            time.sleep(0.01)
    """
    timed = """
        import pathlib, sys, time
        own = pathlib.Path(sys.argv[1])
        while not own.with_name("other").exists():
            time.sleep(0.01)
        own.with_suffix(".ready").touch()
        input()
        status = pathlib.Path("/proc", own.with_name("other").read_text(), "status")
        for _ in range(1000):
            if not (is_paused := "stopped" in status.read_text()):
                time.sleep(0.01)
        own.with_suffix(".json").write_text(str(is_paused))
    """
    own = [job(tmp_path, "other", other), job(tmp_path, "timed", timed)]
    assert run(own) == [jobs.PASSED] * 2
    assert own[1].result.read_text() == "True"


def test_the_entry_points_need_no_packaging_tool(tmp_path):
    own = plan.make(tmp_path, 16, on_host=False)
    assert "-m pip" not in own.build.command[-1]
    paths = own.checks[0].variables["PYTHONPATH"].split(":")
    written = next(importlib.metadata.distributions(name="systolic", path=paths))
    assert written.locate_file("").is_relative_to(tmp_path)
    assert set(written.entry_points) == set(importlib.metadata.distribution("systolic").entry_points)


def test_the_report_has_ratios_shares_and_problems(tmp_path):
    own = plan.make(tmp_path, 16, on_host=False)
    times = {plan.COMPILED: 2e-3, plan.JAX: 1e-3, plan.FUSED: 3e-3, plan.EAGER: 4e-3}
    for each in own.jobs:
        each.state = jobs.PASSED
    for (_, contender), each in own.steps.items():
        result = {"seconds": times.get(contender, 1e-2), "first": [5.0], "seconds_to_issue": 5e-4}
        each.result.write_text(json.dumps(result | ({"launches": 3.0} if contender in plan.OURS else {})))
    work = dict.fromkeys(own.workloads, (5e11, 3e8))
    own.facts.result.write_text(json.dumps({"machine": "a card", "peaks": [1e15, 3e12], "work": work}))
    text = report.text(own, 1)
    assert "Every part passed." in text
    assert "| llama | 10 | 3 | 2 | 10 | 10 | 1 | 4 | 10 |" in text
    assert "| llama | 5%, 1% | 17%, 3% | 25%, 5% | 5%, 1% | 5%, 1% | 50%, 10% |" in text
    assert "| llama | 0.5 (3) | 0.5 (3) | 0.5 (3) | 0.5 (3) | 0.5 (3) | 0.5 | 0.5 | 0.5 |" in text
    assert "geometric mean 2.00" in text
    assert (text.count("1.05 is NOT MET"), text.count("1.0 is met")) == (1, 1)

    own.steps["mlp", plan.FUSED].result.write_text(json.dumps(result | {"first": [float("nan")]}))
    broken = own.steps["chain", plan.COMPILED]
    broken.result.unlink()
    broken.state = jobs.FAILED
    broken.log.write_text("its last words")
    assert report.problems(own) == [
        "chain, compiled: FAILED",
        "mlp, DeferAndFuse: its result has nan where eager PyTorch's has 5",
    ]
    text = report.text(own, 1)
    assert "its last words" in text
    assert "NOT MET" not in text.partition("DeferAndFuse against")[0], "seven workloads are no verdict on eight"
