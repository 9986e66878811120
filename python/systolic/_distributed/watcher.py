"""Finds out, through the group's store, why a collective is late or has gone wrong, and fails it with that reason.

A rank whose meeting (see graph/meeting.h) is in doubt writes down which one it is at. Whoever has not is missing.
"""

import atexit
import collections
import datetime
import itertools
import json
import sys
import threading
import time
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from torch._C._distributed_c10d import Store

from systolic import _C, _explain

_IDLE_SECONDS = 0.25
_POLL_SECONDS = 0.1
_STORE_TIMEOUT = datetime.timedelta(seconds=5)
# How long a rank that has seen a mismatch waits for the others to say what they have.
_GRACE_SECONDS = 1.5
_SHOWN_CHARACTERS = 200


class Meeting(NamedTuple):
    """As the core reports one."""

    id: int
    program: int
    fingerprint: str
    sequences: dict[int, int]
    waited: float
    timeout: float
    summary: str
    trouble: str | None


class Roll:
    """One group's keys in the store."""

    def __init__(self, store: Store, name: str, ranks: list[int], own: int) -> None:
        self._store, self._name, self._ranks, self._own = store, name, ranks, ranks[own]
        self._announced: dict[str, Any] = {"sequence": 0}
        self.has_lost_store = False
        store.set_timeout(_STORE_TIMEOUT)
        store.set(f"at/{self._own}", json.dumps(self._announced))
        store.set(f"lines/{self._own}", "[]")

    def call(self, meeting: Meeting, sequence: int) -> str | None:
        """Why the meeting has failed, or None if it may yet succeed."""
        if self._store.check(["verdict"]):
            return self._store.get("verdict").decode()
        title = f"{_title(meeting)}, number {sequence} in process group {self._name!r},"
        if meeting.trouble:
            return f"{title} failed on rank {self._own}: {meeting.trouble}"
        own = {"sequence": sequence, "fingerprint": meeting.fingerprint, "title": _title(meeting)}
        if own != self._announced:
            self._store.set(f"at/{self._own}", json.dumps(own))
            self._announced = own
        if len(self._camps(sequence)) > 1:
            return self._mismatch(meeting, sequence)
        if meeting.waited < meeting.timeout:
            return None
        missing = [rank for rank, at in self._read("at").items() if at["sequence"] < sequence]
        cause = f"{_named(missing)} did not reach it" if missing else "every rank reached it, but it did not end"
        return f"{title} timed out after {meeting.timeout:g} s on rank {self._own}: {cause}"

    def publish(self, verdict: str) -> str:
        """Returns the first that any rank published, since a rank that fails makes others fail in turn."""
        return self._store.compare_set("verdict", "", verdict).decode()

    def _read(self, kind: str) -> dict[int, Any]:
        values = self._store.multi_get([f"{kind}/{rank}" for rank in self._ranks])
        return dict(zip(self._ranks, map(json.loads, values), strict=True))

    def _camps(self, sequence: int) -> list[dict[int, str]]:
        """For each program that was brought to the meeting, its ranks' titles."""
        camps: dict[str, dict[int, str]] = collections.defaultdict(dict)
        for rank, at in self._read("at").items():
            if at["sequence"] == sequence:
                camps[at["fingerprint"]][rank] = at["title"]
        return list(camps.values())

    def _mismatch(self, meeting: Meeting, sequence: int) -> str:
        noted = _explain.shared_programs.get(meeting.program)
        self._store.set(f"lines/{self._own}", json.dumps(noted.lines if noted else ["?"]))
        deadline = time.monotonic() + _GRACE_SECONDS
        while not all((lines := self._read("lines")).values()) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        camps = self._camps(sequence)
        texts = [f"{_named(camp)}: {next(iter(camp.values()))}" for camp in camps]
        listings = [lines[next(iter(camp))] for camp in camps]
        if any(_is_fused(listing) for listing in listings):
            texts = [text + difference for text, difference in zip(texts, _differences(listings), strict=True)]
            advice = (
                "Within spmd_safe, every rank must run the same ops on the same shapes, and make the same reads of a "
                "collective's results. Move what differs out of the function, or remove spmd_safe."
            )
        else:
            advice = "Every rank must call the same collectives, in the same order, on the same shapes and dtypes."
        heading = f"The ranks of process group {self._name!r} disagree on its collective number {sequence}."
        return "\n".join([heading, *(f"  {text}" for text in texts), advice])


def _title(meeting: Meeting) -> str:
    noted = _explain.shared_programs.get(meeting.program)
    return meeting.summary + (f" (first launched at {noted.source})" if noted else "")


def _named(ranks: Iterable[int]) -> str:
    return " and ".join(f"rank {rank}" for rank in sorted(ranks))


def _is_fused(listing: Sequence[str]) -> bool:
    return sum(line.startswith("op ") for line in listing) > 1


def _differences(listings: Sequence[Sequence[str]]) -> list[str]:
    rows = itertools.zip_longest(*listings, fillvalue="nothing")
    first = next((row for row in rows if len(set(row)) > 1), None)
    if first is None or not all(listings):
        return [""] * len(listings)
    return [f"\n    where it first differs, it has {line[:_SHOWN_CHARACTERS]}" for line in first]


_rolls: dict[int, Roll] = {}
_thread: threading.Thread | None = None
_stops = threading.Event()


def watch(group: int, roll: Roll) -> None:
    """Starts the thread if need be."""
    global _thread
    _rolls[group] = roll
    if _thread is None:
        _C.set_watched(True)
        _thread = threading.Thread(target=_run, name="tpu_dist watcher", daemon=True)
        _thread.start()
        atexit.register(_stop, _thread)


def _run() -> None:
    while not _stops.is_set():
        if (fields := _C.meeting_in_doubt(_IDLE_SECONDS)) is None:
            for group in [group for group in list(_rolls) if not _C.group_is_in_use(group)]:
                del _rolls[group]
        elif verdict := _judge(meeting := Meeting(*fields)):
            _C.fail_meeting(meeting.id, verdict)
        else:
            time.sleep(min(_POLL_SECONDS, max(meeting.timeout - meeting.waited, 0)))


def _judge(meeting: Meeting) -> str | None:
    rolls = [(_rolls[group], sequence) for group, sequence in meeting.sequences.items()]
    verdict = None
    try:
        if not any(roll.has_lost_store for roll, _ in rolls):
            verdict = next(filter(None, (roll.call(meeting, sequence) for roll, sequence in rolls)), None)
            for roll, _ in rolls:
                verdict = verdict and roll.publish(verdict)
            return verdict
    except RuntimeError:
        for roll, _ in rolls:
            roll.has_lost_store = True
    if verdict or (not meeting.trouble and meeting.waited < meeting.timeout):
        return verdict
    cause = meeting.trouble or "it timed out, and the group's store is gone, so rank 0 has probably died or left"
    return f"{_title(meeting)} failed: {cause}"


def _stop(thread: threading.Thread) -> None:
    """A thread that is within the core when the interpreter ends would abort the process."""
    if _C.is_forked():
        return
    try:
        if not hasattr(sys, "last_value"):
            _C.wait_for_meetings()
    except (KeyboardInterrupt, RuntimeError) as error:
        print(f"Systolic: work that nothing read has failed: {error!s}", file=sys.stderr)
    _stops.set()
    _C.set_watched(False)
    thread.join()
