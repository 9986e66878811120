"""Finds out, through the group's store, why a collective is late or has gone wrong, and fails it with that reason.

A rank whose launch is in doubt writes down which one it is at, and any rank that has not done so is missing.
`src/graph/distributed/collective_launch.h` has the states of such a launch.
"""

import atexit
import collections
import datetime
import itertools
import json
import re
import sys
import threading
import time
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from torch._C._distributed_c10d import Store

from systolic import _C
from systolic._diagnostics import explain

_IDLE_SECONDS = 0.25
_POLL_SECONDS = 0.1
_STORE_TIMEOUT = datetime.timedelta(seconds=5)
# How long a rank that has seen a mismatch waits for the others to say what they have.
_GRACE_SECONDS = 1.5
_SHOWN_CHARACTERS = 200
# A collective lists its group's devices before its three numbers. Ranks that use sibling groups rightly differ there.
_MEMBERS = re.compile(r"(?:\[[\d, ]+\]|\d+); int; int; float\)")
# A collective's title says what its other arguments mean.
_SETTINGS = re.compile(r";.*; (?=\) in a group of)")


class Launch(NamedTuple):
    """As the core reports one."""

    id: int
    program: int
    fingerprint: str
    sequences: dict[int, int]
    waited: float
    timeout: float
    summary: str
    transport_error: str | None


class GroupStore:
    """One group's keys in the store."""

    def __init__(self, store: Store, name: str, ranks: list[int], own: int) -> None:
        self._store, self._name, self._ranks, self._own = store, name, ranks, ranks[own]
        self._announced: dict[str, Any] = {"sequence": 0}
        self.is_lost = False
        store.set_timeout(_STORE_TIMEOUT)
        store.set(f"at/{self._own}", json.dumps(self._announced))
        store.set(f"lines/{self._own}", "[]")

    def diagnose(self, launch: Launch, sequence: int) -> str | None:
        """Why the launch has failed, or None if it may yet succeed."""
        if self._store.check(["reason"]):
            return self._store.get("reason").decode()
        if launch.transport_error:
            return self.failure(launch, sequence)
        own = {"sequence": sequence, "fingerprint": launch.fingerprint, "title": _title(launch)}
        if own != self._announced:
            self._store.set(f"at/{self._own}", json.dumps(own))
            self._announced = own
        if len(self._ranks_by_program(sequence)) > 1:
            return self._mismatch(launch, sequence)
        if launch.waited < launch.timeout:
            return None
        missing = [rank for rank, at in self._read("at").items() if at["sequence"] < sequence]
        cause = f"{_named(missing)} did not reach it" if missing else "every rank reached it, but it did not end"
        return self.timeout(launch, sequence, cause)

    def failure(self, launch: Launch, sequence: int) -> str:
        """The reason for a launch whose transport has failed."""
        return f"{self._numbered(launch, sequence)} failed on rank {self._own}: {launch.transport_error}"

    def timeout(self, launch: Launch, sequence: int, cause: str) -> str:
        """The reason for one that has waited too long."""
        return f"{self._numbered(launch, sequence)} timed out after {launch.timeout:g} s on rank {self._own}: {cause}"

    def publish(self, reason: str) -> str:
        """Returns the first that any rank published, since a rank that fails makes others fail in turn."""
        return self._store.compare_set("reason", "", reason).decode()

    def _numbered(self, launch: Launch, sequence: int) -> str:
        return f"{_title(launch)}, number {sequence} in process group {self._name!r},"

    def _read(self, kind: str) -> dict[int, Any]:
        values = self._store.multi_get([f"{kind}/{rank}" for rank in self._ranks])
        return dict(zip(self._ranks, map(json.loads, values), strict=True))

    def _ranks_by_program(self, sequence: int) -> list[dict[int, str]]:
        """For each program that some rank has launched as that number, the titles by rank."""
        programs: dict[str, dict[int, str]] = collections.defaultdict(dict)
        for rank, at in self._read("at").items():
            if at["sequence"] == sequence:
                programs[at["fingerprint"]][rank] = at["title"]
        return list(programs.values())

    def _mismatch(self, launch: Launch, sequence: int) -> str:
        noted = explain.shared_programs.get(launch.program)
        self._store.set(f"lines/{self._own}", json.dumps(_listing(noted.description) if noted else [["?", ""]]))
        deadline = time.monotonic() + _GRACE_SECONDS
        while not all((lines := self._read("lines")).values()) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        programs = self._ranks_by_program(sequence)
        texts = [f"{_named(ranks)}: {next(iter(ranks.values()))}" for ranks in programs]
        listings = [lines[next(iter(ranks))] for ranks in programs]
        if any(_is_fused(listing) for listing in listings):
            texts = [text + difference for text, difference in zip(texts, _differences(listings), strict=True)]
            advice = (
                "Within spmd_safe or a captured graph, every rank must run the same ops on the same shapes, and make "
                "the same reads of a collective's results. Move what differs out of it, or do without it."
            )
        else:
            advice = "Every rank must call the same collectives, in the same order, on the same shapes and dtypes."
        heading = f"The ranks of process group {self._name!r} disagree on its collective number {sequence}."
        return "\n".join([heading, *(f"  {text}" for text in texts), advice])


def _title(launch: Launch) -> str:
    noted = explain.shared_programs.get(launch.program)
    return launch.summary + (f" (first launched at {noted.source})" if noted else "")


def _named(ranks: Iterable[int]) -> str:
    return " and ".join(f"rank {rank}" for rank in sorted(ranks))


def _listing(program: _C.ProgramEvent) -> list[tuple[str, str]]:
    """The parts of a program's key, each with its kind, in the order in which a difference is worth showing."""
    hashed = {"outputs": program.outputs, "wiring": program.wiring, "options": program.options}
    return [
        *(
            ("op", _MEMBERS.sub(lambda found: f") in a group of {found[0].count(',') + 1}", call))
            for call in program.calls
        ),
        *(("buffer", buffer) for buffer in program.buffers),
        *((kind, f"#{fingerprint[0]:016x}") for kind, fingerprint in hashed.items()),
    ]


def _is_fused(listing: Sequence[Sequence[str]]) -> bool:
    return sum(kind == "op" for kind, _ in listing) > 1


def _differences(listings: Sequence[Sequence[Sequence[str]]]) -> list[str]:
    rows = itertools.zip_longest(*(map(" ".join, listing) for listing in listings), fillvalue="nothing")
    first = next((row for row in rows if len(set(row)) > 1), None)
    if first is None or not all(listings):
        return [""] * len(listings)
    return [f"\n    where it first differs, it has {_SETTINGS.sub('', line)[:_SHOWN_CHARACTERS]}" for line in first]


_stores: dict[int, GroupStore] = {}
_thread: threading.Thread | None = None
_asking: threading.Thread | None = None
_stops = threading.Event()


def watch(group: int, store: GroupStore) -> None:
    """Starts the thread if need be."""
    global _thread
    _stores[group] = store
    if _thread is None:
        _C.set_watched(True)
        _thread = threading.Thread(target=_run, name="tpu_dist watcher", daemon=True)
        _thread.start()
        atexit.register(_stop, _thread)


def _run() -> None:
    while not _stops.is_set():
        if (fields := _C.collective_in_doubt(_IDLE_SECONDS)) is None:
            for group in [group for group in list(_stores) if not _C.group_is_in_use(group)]:
                del _stores[group]
        elif reason := _diagnose(launch := Launch(*fields)):
            _C.fail_collective(launch.id, reason)
        else:
            time.sleep(min(_POLL_SECONDS, max(launch.timeout - launch.waited, 0)))


def _diagnose(launch: Launch) -> str | None:
    global _asking
    stores = [(_stores[group], sequence) for group, sequence in launch.sequences.items()]
    answers: list[str | None] = []
    # A store behind a dead link blocks its caller for as long as the job's start may take, whatever its timeout.
    if not (_asking and _asking.is_alive()) and not any(store.is_lost for store, _ in stores):
        _asking = threading.Thread(target=_ask, args=(launch, stores, answers), name="tpu_dist store", daemon=True)
        _asking.start()
        _asking.join(_STORE_TIMEOUT.total_seconds())
    if answers:
        return answers[-1]
    store, sequence = stores[0]
    if launch.transport_error:
        return store.failure(launch, sequence)
    if launch.waited < launch.timeout:
        return None
    cause = "the group's store does not answer, so rank 0 has died or left, or its host and this one are cut off"
    return store.timeout(launch, sequence, cause)


def _ask(launch: Launch, stores: list[tuple[GroupStore, int]], answers: list[str | None]) -> None:
    """Appends what is known after each exchange, since the next may never end."""
    try:
        answers.append(next(filter(None, (store.diagnose(launch, sequence) for store, sequence in stores)), None))
        for store, _ in stores:
            answers.append(answers[-1] and store.publish(answers[-1]))
    except RuntimeError:
        for store, _ in stores:
            store.is_lost = True


def _stop(thread: threading.Thread) -> None:
    """A thread that is within the core when the interpreter ends would abort the process."""
    if _C.is_forked():
        return
    try:
        if not hasattr(sys, "last_value"):
            _C.wait_for_collectives()
    except (KeyboardInterrupt, RuntimeError) as error:
        print(f"Systolic: work that nothing read has failed: {error!s}", file=sys.stderr)
    _stops.set()
    _C.set_watched(False)
    thread.join()
