"""The sweep's bookkeeping: crashes, hangs, resuming and totals."""

import dataclasses
import os
import signal
import threading

from tests.opinfo.journal import Journal
from tests.opinfo.report import Result, totals
from tests.opinfo.supervisor import supervise


def crashing_work(shard, shard_count, finished, crashed, send):
    for name in ["done before", "crashes", "crashes in a batch", "fine"][shard::shard_count]:
        unit = (name, "f32")
        if unit in finished:
            continue
        send((unit, "alone" if unit in crashed else "together"))
        if name == "crashes" or (name == "crashes in a batch" and unit not in crashed):
            os.kill(os.getpid(), signal.SIGKILL)
        send(Result(*unit, cases=1, passed=1))


def hanging_work(shard, shard_count, finished, crashed, send):
    if not finished:
        send((("hangs", "f32"), "alone" if crashed else "together"))
        threading.Event().wait()


def test_the_sweep_survives_crashes():
    results = []
    supervise(crashing_work, 2, 600, {("done before", "f32")}, results.append)
    assert {result.entry: result.failures for result in results} == {
        "crashes": ["crashes f32: crashed with SIGKILL alone"],
        "crashes in a batch": ["crashes in a batch f32: crashed with SIGKILL together, but not one case at a time"],
        "fine": [],
    }


def test_the_sweep_survives_a_hang():
    results = []
    supervise(hanging_work, 1, 0, set(), results.append)
    assert [result.failures for result in results] == [["hangs f32: hung alone"]]


def test_a_journal_resumes_only_the_same_sweep(tmp_path):
    path, result = tmp_path / "journal", Result("add", "f32", cases=2, passed=1, failures=["wrong"])
    Journal(path, "settings").append(result)
    path.write_text(path.read_text() + '{"entry": "cut sh')
    Journal(path, "settings").append(result)
    assert Journal(path, "settings").results == [result, result]
    assert Journal(path, "other settings").results == []


def test_totals_count_gaps_and_missing_ops_as_failures():
    passing = Result("a", "f32", cases=2, passed=2)
    results = [
        passing,
        dataclasses.replace(passing, passed=1, gaps=["reason"]),
        dataclasses.replace(passing, passed=1, missing_ops=["aten::b"]),
        Result("not on the CPU", "f32"),
    ]
    assert list(totals(results, ["f32"])) == [
        "f32: 1/3 (33.3%) entries pass; 0 wrong, 1 miss an op, 1 known gaps; 6 cases"
    ]
